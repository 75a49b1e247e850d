"""EC2 and instance metadata. No other package of the daemon sees boto3 or its errors."""
