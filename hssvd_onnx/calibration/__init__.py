"""Running a model on the samples to learn what each layer reads, and how much its errors matter."""
