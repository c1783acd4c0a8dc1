"""The report: `evidence` loads a source, `findings` works out the figures, `wording` and `page` say them."""
