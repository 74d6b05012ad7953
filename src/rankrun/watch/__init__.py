"""`rankrun watch`: monitors workers that another launcher starts."""
