"""The model tools. `commands` declares them; the other modules do the work, and are imported only when one runs."""
