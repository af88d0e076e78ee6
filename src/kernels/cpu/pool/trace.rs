//! Times each parallel loop's tasks, so that `benches/predict.py` can tell how more cores would do.
//!
//! If `ROTARY_TRACE` names a file, all tasks run on their caller's thread. Each loop adds a line to the
//! file: the nanoseconds since the last loop ended, and then those of each task.

use std::fs::File;
use std::io::Write;
use std::sync::{LazyLock, Mutex};
use std::time::Instant;

/// The file, and when the last loop ended.
static TRACE: LazyLock<Option<Mutex<(File, Instant)>>> = LazyLock::new(|| {
    let file = File::create_new(std::env::var_os("ROTARY_TRACE")?).ok()?;
    Some(Mutex::new((file, Instant::now())))
});

pub(crate) fn is_on() -> bool {
    TRACE.is_some()
}

pub(super) fn run(tasks: usize, body: &dyn Fn(usize)) {
    // A loop inside a task is part of that task.
    let Some(mut trace) = TRACE.as_ref().and_then(|trace| trace.try_lock().ok()) else {
        return (0..tasks).for_each(body);
    };
    let (file, last_end) = &mut *trace;
    let mut times = vec![last_end.elapsed()];
    for task in 0..tasks {
        let began = Instant::now();
        body(task);
        times.push(began.elapsed());
    }
    let words = Vec::from_iter(times.iter().map(|time| time.as_nanos().to_string()));
    let _ = file.write_all((words.join(" ") + "\n").as_bytes());
    *last_end = Instant::now();
}
