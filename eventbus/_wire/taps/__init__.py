"""One tap for each HTTP client. A tap never reads ahead of the application, and never uses up a request's body."""
