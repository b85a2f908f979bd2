"""What the tests share: sample data, peers, servers, and the scripts that run in other processes."""
