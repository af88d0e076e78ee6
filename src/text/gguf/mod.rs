//! A tokenizer as GGUF's keys hold it: a list of tokens, and the name of one of llama.cpp's ways to
//! split a text.

mod prompting;
mod read;
mod sentencepiece;
mod split;
mod vocabulary;
mod write;
