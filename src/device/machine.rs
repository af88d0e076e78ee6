//! The host's cores and memory.

use std::sync::OnceLock;

use sysinfo::{MemoryRefreshKind, System};

use crate::error::{Result, ensure};

static THREADS: OnceLock<usize> = OnceLock::new();

/// The physical cores that this process may use. A second thread on a core does not speed up a
/// matrix product.
pub(crate) fn cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    System::physical_core_count().map_or(allowed, |physical| physical.clamp(1, allowed))
}

/// Sets how many CPU threads this process computes with. Call it before any model runs.
/// The default is one for each physical core.
pub fn set_threads(count: usize) -> Result<()> {
    ensure!(
        (1..=1024).contains(&count),
        "the number of threads must be from 1 to 1024, not {count}"
    );
    let fixed = *THREADS.get_or_init(|| count);
    ensure!(
        fixed == count,
        "this process already computes with {fixed} threads; set the number before running a model"
    );
    // A program that has set up rayon itself keeps its own choice.
    let _ = rayon::ThreadPoolBuilder::new()
        .num_threads(count)
        .build_global();
    #[cfg(feature = "tch")]
    tch::set_num_threads(count as i32);
    Ok(())
}

pub(crate) fn threads() -> usize {
    *THREADS.get_or_init(cores)
}

/// Bytes that can be allocated without swapping, within the container's limit if there is one.
pub(crate) fn available_memory() -> u64 {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| {
        limits.total_memory.saturating_sub(limits.rss)
    });
    // Zero means that the system does not say.
    match system.available_memory() {
        0 => container,
        available => available.min(container),
    }
}
