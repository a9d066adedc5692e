"""Who held which GPU when, from job records or from the job labels of samples."""
