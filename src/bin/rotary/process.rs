//! What belongs to the process as a whole: signals, panics and the allocator.

use std::ffi::c_long;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8};

use rotary_lm::{Error, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level;

/// Every layer frees and takes buffers of the same sizes. The system's allocator returns each to
/// the kernel and faults it in again, where this one reuses them, and keeps them in huge pages.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

static SIGNAL: AtomicU8 = AtomicU8::new(0);
static GRACEFUL: AtomicBool = AtomicBool::new(false);
static FIRST_PANIC: Mutex<Option<String>> = Mutex::new(None);
/// The terminal's settings from before a line editor first changed them.
#[cfg(unix)]
static TERMINAL: std::sync::OnceLock<libc::termios> = std::sync::OnceLock::new();

pub fn set_up() {
    #[cfg_attr(not(unix), expect(unused_mut))]
    let mut signals = vec![SIGINT, SIGTERM];
    #[cfg(unix)]
    // SAFETY: these calls only choose how to react to a signal, and our one handler is safe in one.
    unsafe {
        // A file-size limit becomes a write error like any other, and `nohup` keeps its meaning.
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        let on_lost_file = report_lost_file as *const () as libc::sighandler_t;
        libc::signal(libc::SIGBUS, on_lost_file);
        if libc::signal(libc::SIGHUP, libc::SIG_IGN) != libc::SIG_IGN {
            signals.push(libc::SIGHUP);
        }
    }
    for number in signals {
        let react = move || {
            let again = SIGNAL.swap(number as u8, SeqCst) != 0;
            if !GRACEFUL.load(SeqCst) || (again && number == SIGINT) {
                #[cfg(unix)]
                restore_terminal();
                low_level::exit(128 + number);
            }
        };
        // SAFETY: the handler uses only atomics and system calls that are safe in a signal.
        let _ = unsafe { low_level::register(number, react) };
    }

    panic::set_hook(Box::new(|info| {
        if let Ok(mut first) = FIRST_PANIC.lock() {
            let cause = info.to_string().replace("panicked at ", "");
            first.get_or_insert(cause.replace('\n', " "));
        }
    }));
}

/// A mapped file that shrinks raises SIGBUS where it is next read, as when `cp` begins to write over
/// it. Between two passes the library finds that out by itself, and names the file.
#[cfg(unix)]
extern "C" fn report_lost_file(_signal: libc::c_int) {
    const MESSAGE: &[u8] =
        b"\nerror: a model's file changed while the model was in use, or its disk failed; load it \
        again. To replace a model that is running, rename the new file over it, as `mv` does\n";
    static REPORTED: AtomicBool = AtomicBool::new(false);
    // Other threads return, fault again, and so wait for the first to end the process.
    if !REPORTED.swap(true, SeqCst) {
        restore_terminal();
        // SAFETY: the call only reads the message.
        unsafe { libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len()) };
        low_level::exit(1);
    }
}

/// Has a signal that ends the process put the terminal on standard input back as it is now.
pub fn remember_terminal() {
    #[cfg(unix)]
    // SAFETY: the settings are plain numbers, which the call fills in.
    unsafe {
        let mut settings = std::mem::zeroed();
        if libc::tcgetattr(libc::STDIN_FILENO, &mut settings) == 0 {
            let _ = TERMINAL.set(settings);
        }
    }
}

#[cfg(unix)]
fn restore_terminal() {
    const NO_BRACKETED_PASTE: &[u8] = b"\x1b[?2004l";
    if let Some(settings) = TERMINAL.get() {
        // SAFETY: both calls only read what they are given.
        unsafe {
            libc::tcsetattr(libc::STDIN_FILENO, libc::TCSANOW, settings);
            libc::write(
                libc::STDIN_FILENO,
                NO_BRACKETED_PASTE.as_ptr().cast(),
                NO_BRACKETED_PASTE.len(),
            );
        }
    }
}

/// A training step frees what the next one takes again: all the gradients, and the head's logits.
/// This stops the allocator from giving them back to the system in between.
pub fn keep_freed_memory() {
    use mimalloc::sys::{mi_option_arena_purge_immediate_size, mi_option_purge_delay};
    const MILLISECONDS: c_long = 60_000;
    const KIBIBYTES: c_long = 1 << 30;
    mimalloc::option_set(mi_option_purge_delay, MILLISECONDS);
    mimalloc::option_set(mi_option_arena_purge_immediate_size, KIBIBYTES);
    // libtorch allocates with the C library.
    #[cfg(all(feature = "tch", target_os = "linux", target_env = "gnu"))]
    // SAFETY: these calls only change settings of the allocator.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
        libc::mallopt(libc::M_MMAP_MAX, 0);
    }
}

/// The signal that asked the process to stop, if one has.
pub fn signal() -> Option<u8> {
    Some(SIGNAL.load(SeqCst)).filter(|&number| number != 0)
}

/// Forgets a Ctrl-C that has been dealt with.
pub fn forget_interrupt() {
    let _ = SIGNAL.compare_exchange(SIGINT as u8, 0, SeqCst, SeqCst);
}

/// Forgets a SIGTERM, where that is the usual way to end.
pub fn forget_termination() {
    let _ = SIGNAL.compare_exchange(SIGTERM as u8, 0, SeqCst, SeqCst);
}

/// Runs work that watches for signals and has something to keep. At any other time a signal ends
/// the process at once, and so does a second Ctrl-C.
pub fn gracefully<T>(work: impl FnOnce() -> T) -> T {
    GRACEFUL.store(true, SeqCst);
    let result = work();
    GRACEFUL.store(false, SeqCst);
    result
}

/// Forgets the panics that have been dealt with, so that none is blamed for a later failure.
pub fn forget_panics() {
    if let Ok(mut first) = FIRST_PANIC.lock() {
        *first = None;
    }
}

/// Burn's backends report a full or lost device by panicking. This turns that into an error.
pub fn without_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        let first = FIRST_PANIC.lock().ok().and_then(|mut first| first.take());
        let cause = first.unwrap_or_default();
        // A backend's panic has no type, so only its words can say what happened.
        let words = ["memory", "allocat", "too big", "toobig"];
        let message = if words.iter().any(|word| cause.to_lowercase().contains(word)) {
            format!(
                "the device ran out of memory; try a smaller --batch-size or --seq-len, gradient checkpointing \
                 (--recompute), or --backend flex ({cause})"
            )
        } else {
            format!("an internal check failed; please report this: {cause}")
        };
        Err(Error::Device(message.into()))
    })
}
