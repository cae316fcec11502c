"""The records that `check_kernel` produces, and the sentences that describe them.

The harness fills these records with facts. Each record's `describe` method is the only place where
those facts become English.
"""
