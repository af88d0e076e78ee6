//! The host's threads and memory.

use std::sync::OnceLock;

use sysinfo::{MemoryRefreshKind, Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

use super::cores;
use crate::error::{Result, ensure};

static THREADS: OnceLock<usize> = OnceLock::new();

/// Sets how many CPU threads this process computes with. Call it before any model runs.
/// The default is one for each physical core, not counting efficiency cores.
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

/// Bytes that can be allocated without swapping, within the limits of the container, of the job's
/// own cgroup (as under Slurm) and of `ulimit`.
pub(crate) fn available_memory() -> u64 {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let pid = Pid::from_u32(std::process::id());
    let only_memory = ProcessRefreshKind::nothing().with_memory().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, only_memory);
    let process = system.process(pid);

    // Zero means that the system does not say.
    let mut free = Some(system.available_memory())
        .filter(|&free| free > 0)
        .unwrap_or(u64::MAX);
    let own_group = process.and_then(Process::cgroup_limits);
    for group in [system.cgroup_limits(), own_group].into_iter().flatten() {
        free = free.min(group.total_memory.saturating_sub(group.rss));
    }
    let mapped = process.map_or(0, Process::virtual_memory);
    free.min(address_space().saturating_sub(mapped))
}

/// What `ulimit -v` and `ulimit -d` allow.
#[cfg(target_os = "linux")]
fn address_space() -> u64 {
    let mut least = u64::MAX;
    for resource in [libc::RLIMIT_AS, libc::RLIMIT_DATA] {
        let mut limit = libc::rlimit64 {
            rlim_cur: 0,
            rlim_max: 0,
        };
        // SAFETY: the call only fills in `limit`.
        if unsafe { libc::getrlimit64(resource, &mut limit) } == 0 {
            least = least.min(limit.rlim_cur);
        }
    }
    least
}

/// Other systems do not enforce these limits.
#[cfg(not(target_os = "linux"))]
fn address_space() -> u64 {
    u64::MAX
}
