//! Sharing a kernel's work between threads.

mod buffers;
mod handoff;
pub(super) mod read_ahead;
mod threads;
pub(super) mod trace;

use std::sync::atomic;

#[cfg(feature = "text")]
pub(crate) use buffers::for_each;
pub(crate) use buffers::zeros;
pub(super) use buffers::{Shared, each_block, for_blocks, new_blocks, rows_per_task, write_blocks};
pub(super) use threads::{run, thread_index};
