"""Random programs on padded batches of tokens, which test that only rows that no result can see are skipped.

Half of them have *lookalikes*: steps that resemble those which hide padding, and do read a padded row.
"""
