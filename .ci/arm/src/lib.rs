//! The crate's CPU kernels and weight formats with their own tests, and nothing that needs Burn.
#![cfg(test)]
// Most of the kernels' callers are not here, and neither are the crate's features.
#![allow(dead_code, unused_imports, unused_macros, unexpected_cfgs)]

#[path = "../../../src/error/mod.rs"]
mod error;

#[path = "../../../src/quant/mod.rs"]
mod quant;

#[path = "../../../src/kernels"]
mod kernels {
    pub(crate) mod cpu;
}

/// Stands in for the crate's own module, which needs Burn.
mod device {
    pub(crate) fn threads() -> usize {
        2
    }
}

mod training;
