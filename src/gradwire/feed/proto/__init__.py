"""Message definitions, and the code generated from them. Each `.proto` file says how."""
