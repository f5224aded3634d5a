"""Jobs in a table. The three databases share their flow, and each has its own hot statements."""
