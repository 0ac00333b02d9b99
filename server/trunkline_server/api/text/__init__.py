"""Text in, answers out: embeddings, reranking and classification for models that have a tokenizer."""
