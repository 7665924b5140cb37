"""The intermediate representation that all passes read and write: nodes over values."""
