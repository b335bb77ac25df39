"""OpenAI's API over HTTP, as a thin layer on `Model`."""
