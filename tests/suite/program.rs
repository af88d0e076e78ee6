//! Running the `rotary` program in a scratch folder.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::{Scratch, assert_says, backend};

pub const ROTARY: &str = env!("CARGO_BIN_EXE_rotary");

pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self {
            status: output.status.code(),
            stdout,
            stderr,
        }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        self.ok().stdout.parse().unwrap()
    }

    #[track_caller]
    pub fn refused(self, words: &[&str]) {
        assert_eq!(self.status, Some(1), "{}", self.stderr);
        assert!(!self.stderr.contains("internal check"), "{}", self.stderr);
        assert_says(&self.stderr, words);
    }
}

impl Scratch {
    /// `program` in this folder, cut off from the hub and from the user's cache and token.
    pub fn launcher(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.path(""))
            .env("HF_HOME", self.path("hub home"))
            .env("XDG_CACHE_HOME", self.path("cache home"))
            .env("HF_HUB_OFFLINE", "1");
        for name in [
            "HF_TOKEN",
            "HF_TOKEN_PATH",
            "HF_HUB_CACHE",
            "HF_ENDPOINT",
            "TRANSFORMERS_OFFLINE",
            // On Windows, these tell which shell to quote for.
            "MSYSTEM",
            "PROMPT",
        ] {
            command.env_remove(name);
        }
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = self.launcher(ROTARY);
        command.args(words(line));
        command
    }

    pub fn run(&self, line: &str) -> Outcome {
        Outcome::of(self.command(line).spawn().unwrap())
    }
}

/// A command line's words. Unless it names a backend, it gets the suite's, which starts faster than
/// a search for a GPU.
pub fn words(line: &str) -> Vec<String> {
    let named = line.contains("--backend") || line.starts_with("completions");
    let flag = if named {
        String::new()
    } else {
        format!("--backend {}", backend())
    };
    format!("{line} {flag}")
        .split_whitespace()
        .map(str::to_owned)
        .collect()
}

#[track_caller]
pub fn wait_until(done: impl Fn() -> bool) {
    let began = Instant::now();
    while !done() {
        assert!(began.elapsed() < Duration::from_secs(300), "waited in vain");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[cfg(unix)]
pub fn signal(process: u32, name: &str) {
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -{name} {process}")])
            .status()
            .unwrap()
            .success()
    );
}
