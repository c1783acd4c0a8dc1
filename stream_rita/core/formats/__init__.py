"""The layout of everything that is stored or published."""
