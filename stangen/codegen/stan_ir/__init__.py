"""The intermediate representation of Stan code: expressions, statements and symbols."""
