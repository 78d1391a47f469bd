# Any text: perplexity=FILE.
type: perplexity
