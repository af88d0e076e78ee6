//! How many cores are worth a thread.
//!
//! A second thread on a core does not speed up a matmul, and a thread on an efficiency core holds
//! up the others at the end of each one.

use sysinfo::System;

/// The physical performance cores that this process may use.
pub(crate) fn cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    let found = performance_cores().or_else(System::physical_core_count);
    found.map_or(allowed, |count| count.clamp(1, allowed))
}

#[cfg(target_os = "linux")]
fn performance_cores() -> Option<usize> {
    linux::performance_cores("/sys/devices".as_ref())
}

#[cfg(target_os = "linux")]
mod linux {
    use std::fs;
    use std::ops::RangeInclusive;
    use std::path::Path;

    use itertools::Itertools;

    /// Intel's hybrid processors list their performance cores, and Arm's give each core a capacity.
    /// Gives `None` if there is only one kind of core.
    pub(super) fn performance_cores(devices: &Path) -> Option<usize> {
        let read = |name: &str| fs::read_to_string(devices.join(name)).ok();
        let about = |cpu: usize, name: &str| read(&format!("system/cpu/cpu{cpu}/{name}"));
        let mut fast = cpu_list(&read("system/cpu/online")?)?;
        if let Some(listed) = read("cpu_core/cpus") {
            fast = cpu_list(&listed)?;
        } else {
            let capacity = |cpu| about(cpu, "cpu_capacity")?.trim().parse::<usize>().ok();
            let (online, most) = (
                fast.len(),
                fast.iter().filter_map(|&cpu| capacity(cpu)).max()?,
            );
            // Cores of one kind may differ a little, by their highest clock.
            fast.retain(|&cpu| capacity(cpu).is_none_or(|own| 3 * own >= 2 * most));
            if fast.len() == online {
                return None;
            }
        }
        let cores = fast
            .iter()
            .filter_map(|&cpu| about(cpu, "topology/thread_siblings_list"));
        Some(cores.unique().count()).filter(|&count| count > 0)
    }

    /// Reads a list such as `0-3,8`.
    fn cpu_list(text: &str) -> Option<Vec<usize>> {
        let range = |part: &str| -> Option<RangeInclusive<usize>> {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        let ranges: Option<Vec<_>> = text.trim().split(',').map(range).collect();
        Some(ranges?.into_iter().flatten().collect())
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        /// For processors that each have these siblings and this capacity.
        fn count(listed: Option<&str>, cpus: &[(&str, usize)]) -> Option<usize> {
            let devices = tempfile::tempdir().unwrap();
            let write = |name: &str, text: &str| {
                let path = devices.path().join(name);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, format!("{text}\n")).unwrap();
            };
            write("system/cpu/online", &format!("0-{}", cpus.len() - 1));
            if let Some(listed) = listed {
                write("cpu_core/cpus", listed);
            }
            for (cpu, (siblings, capacity)) in cpus.iter().enumerate() {
                let folder = format!("system/cpu/cpu{cpu}");
                write(&format!("{folder}/topology/thread_siblings_list"), siblings);
                write(&format!("{folder}/cpu_capacity"), &capacity.to_string());
            }
            performance_cores(devices.path())
        }

        #[test]
        fn efficiency_cores_and_second_threads_are_not_counted() {
            let intel = ["0-1", "0-1", "2", "3", "4"].map(|siblings| (siblings, 1024));
            assert_eq!(count(Some("0-1,4"), &intel), Some(2));
            let arm = [("0", 380), ("1", 380), ("2", 870), ("3", 870), ("4", 1024)];
            assert_eq!(count(None, &arm), Some(3));
            assert_eq!(count(None, &[("0", 1024), ("1", 960)]), None);
        }
    }
}

#[cfg(target_os = "macos")]
fn performance_cores() -> Option<usize> {
    let mut count: libc::c_int = 0;
    let mut size = size_of_val(&count);
    let name = c"hw.perflevel0.physicalcpu".as_ptr();
    // SAFETY: the call writes at most `size` bytes to `count`.
    let status = unsafe {
        libc::sysctlbyname(
            name,
            (&raw mut count).cast(),
            &mut size,
            std::ptr::null_mut(),
            0,
        )
    };
    (status == 0 && count > 0).then_some(count as usize)
}

/// The cores of the highest efficiency class, which is the fastest.
#[cfg(windows)]
fn performance_cores() -> Option<usize> {
    use itertools::Itertools;
    use windows_sys::Win32::System::SystemInformation::{
        GetSystemCpuSetInformation, SYSTEM_CPU_SET_INFORMATION as Entry,
    };

    let mut entries = vec![Entry::default(); 2048];
    let (room, mut bytes) = (size_of_val(&entries[..]) as u32, 0);
    let no_process = std::ptr::null_mut();
    // SAFETY: the call writes at most `room` bytes to `entries`.
    let status = unsafe {
        GetSystemCpuSetInformation(entries.as_mut_ptr(), room, &mut bytes, no_process, 0)
    };
    if status == 0 || entries[0].Size as usize != size_of::<Entry>() {
        return None;
    }
    entries.truncate(bytes as usize / size_of::<Entry>());
    // SAFETY: the union has one field, of plain numbers.
    let cpus = entries
        .iter()
        .map(|entry| unsafe { entry.Anonymous.CpuSet });
    let fastest = cpus.max_set_by_key(|cpu| cpu.EfficiencyClass);
    Some(
        fastest
            .iter()
            .unique_by(|cpu| (cpu.Group, cpu.CoreIndex))
            .count(),
    )
}

#[cfg(not(any(target_os = "linux", target_os = "macos", windows)))]
fn performance_cores() -> Option<usize> {
    None
}
