"""The API formats. Each parses, assembles a stream and renders, for clients and upstreams, with no I/O."""
