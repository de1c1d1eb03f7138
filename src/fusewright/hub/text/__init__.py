"""What lies between text and a Generator's tokens: templates, detokenising, stop strings, tools and grammars."""
