//! The tests that use the crate as its users do. They are one program, so Burn is linked once and
//! wgpu starts once.
//!
//! Expected values come from f64 maths in the test itself, or from transformers, PEFT and PyTorch
//! through the files that `tests/fixtures/make` wrote.

mod adapter_base;
mod answer_file;
mod attention;
mod best_step;
mod cache_dtype;
mod checkpoints;
mod checks;
mod choices;
mod cli;
mod columns;
mod compatibility;
mod conformance;
mod cross_attention;
mod data;
mod decoder;
#[cfg(any(feature = "cube", feature = "tch"))]
mod devices;
mod engine;
mod evaluation;
mod families;
mod generation;
mod gguf_export;
mod gguf_read;
mod held_out;
mod hub;
mod hub_data;
mod in_memory;
mod int8_prefill;
mod layers;
mod long_context;
mod long_records;
mod lora;
mod model_files;
mod module;
#[cfg(feature = "mpi")]
mod mpi;
mod own_mixer;
mod own_model;
mod parts;
#[cfg(any(feature = "flex", feature = "ndarray"))]
mod precision;
mod preferences;
mod program;
mod records;
mod recovery;
mod resume;
mod rewards;
mod rollouts;
mod rope;
mod run_plan;
mod saved_modules;
mod schemas;
mod self_extend;
mod self_extend_verbs;
mod serve;
mod settings;
mod shared_prefixes;
mod support;
mod tables;
mod targets;
mod text;
mod training;
mod workbooks;
