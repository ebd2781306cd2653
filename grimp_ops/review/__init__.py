"""The review page: a local web application in which people decide on the cells of a ledger."""
