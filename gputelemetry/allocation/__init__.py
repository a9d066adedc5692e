"""Who held which GPU when, from job records or from the job labels of samples.

`lookup` is the way in. `claims` works out what each record says that its job held, and `holdings` settles the claims.
"""
