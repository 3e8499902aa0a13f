"""The places that models come from: the zoo, the Hugging Face Hub, and users' files."""
