"""Pool the computers you own to run language models too big for any one of them."""
