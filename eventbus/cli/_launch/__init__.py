"""What `eventbus run` sets going inside the program, and inside its Python children."""
