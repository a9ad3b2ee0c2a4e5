"""A tensor whose elements differ in length."""
