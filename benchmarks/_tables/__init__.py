"""The tables of the docs. Each is a function that reads results/ and returns Markdown."""
