//! What a netboot server and a booting node say to each other.
