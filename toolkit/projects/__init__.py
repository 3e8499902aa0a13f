"""Projects: `toolkit.toml`, `toolkit.lock`, and the work that brings them into agreement."""
