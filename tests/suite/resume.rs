//! However a run is stopped, `--resume` ends with the weights of an unbroken run.

use std::fs;
use std::process::Child;

use crate::program::wait_until;
#[cfg(unix)]
use crate::program::{Outcome, ROTARY, signal, words};
use crate::rollouts::{DISTILL_RUN, GRPO_RUN, rollout_workshop};
use crate::support::*;
use crate::training::metric;

/// Three rows and two to a step, so that steps cross epochs.
pub const RUN: &str =
    "finetune -m chat --data chats.jsonl --no-pack --valid-fraction 0 --lr 0.01 --steps 24 --json";

pub fn workshop() -> Scratch {
    let scratch = Scratch::new();
    scratch.model("chat");
    fs::copy(fixture("chats.jsonl"), scratch.path("chats.jsonl")).unwrap();
    scratch
}

pub fn wait_for_step(scratch: &Scratch, step: usize) {
    wait_until(|| {
        fs::read_to_string(scratch.path("out/metrics.jsonl"))
            .is_ok_and(|all| all.lines().count() >= step)
    });
}

pub fn started(scratch: &Scratch, line: &str, step: usize) -> Child {
    let mut command = scratch.command(&format!("{line} --out out --resume"));
    // If the tests run under `nohup`, the program would rightly go on ignoring SIGHUP.
    // SAFETY: `signal` is safe to call between fork and exec.
    #[cfg(unix)]
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(&mut command, || {
            libc::signal(libc::SIGHUP, libc::SIG_DFL);
            Ok(())
        })
    };
    let child = command.spawn().unwrap();
    wait_for_step(scratch, step);
    child
}

/// Kills a run in `out` after it has saved a few steps.
fn kill_after_saves(scratch: &Scratch, line: &str) {
    let mut child = started(scratch, &format!("{line} --save-every 2"), 4);
    child.kill().and(child.wait()).unwrap();
}

/// Stops a run in `out` after a few steps, by a signal that must end it with `status`.
#[cfg(unix)]
pub fn stop_with(scratch: &Scratch, line: &str, (name, status): (&str, i32)) {
    let child = started(scratch, line, 2);
    signal(child.id(), name);
    assert_eq!(Outcome::of(child).status, Some(status));
}

/// Windows has no signal to send.
#[cfg(not(unix))]
pub fn stop_with(scratch: &Scratch, line: &str, _: (&str, i32)) {
    kill_after_saves(scratch, line);
}

pub fn assert_resumes_exactly(scratch: &Scratch, line: &str) {
    let report = scratch
        .run(&format!("{line} --out out --resume --threads 1"))
        .json();
    assert!(
        report["resumed_from_step"].as_u64() > Some(0) && report["steps"] == 24,
        "{report}"
    );
    scratch.run(&format!("{line} --out unbroken")).ok();
    let [resumed, unbroken] = ["out", "unbroken"].map(|name| scratch.path(name));
    assert_same_tensors(&folder_tensors(&resumed), &folder_tensors(&unbroken), 0.0);
    assert_eq!(
        metric(&resumed, "train_loss"),
        metric(&unbroken, "train_loss")
    );
}

#[cfg(unix)]
#[test]
fn each_signal_saves_and_exits() {
    let scratch = workshop();
    let mut reached = 0;
    for (name, status) in [("INT", 130), ("TERM", 143), ("HUP", 129)] {
        let child = started(&scratch, RUN, reached + 1);
        signal(child.id(), name);
        let outcome = Outcome::of(child);
        assert_eq!(outcome.status, Some(status), "{}", outcome.stderr);
        reached = metric(&scratch.path("out"), "train_loss").len();
        assert_eq!(
            read_json(scratch.path("out/state/latest.json"))["step"],
            reached
        );
    }
    assert_resumes_exactly(&scratch, RUN);
}

#[test]
fn kills_in_the_middle_of_saves_lose_nothing() {
    let scratch = workshop();
    let line = format!("{RUN} --full --save-every 1");
    for (round, step) in [2, 5, 8, 11, 14].into_iter().enumerate() {
        let mut child = started(&scratch, &line, step);
        std::thread::sleep(std::time::Duration::from_millis(3 * round as u64));
        child.kill().and(child.wait()).unwrap();
    }
    assert_resumes_exactly(&scratch, &line);
    assert_eq!(
        fs::read_dir(scratch.path("out/state")).unwrap().count(),
        3,
        "two states and their pointer"
    );
}

#[test]
fn a_run_that_samples_resumes_with_the_same_samples_and_weights() {
    for line in [
        GRPO_RUN,
        &format!("{GRPO_RUN} --full --beta 0.1"),
        DISTILL_RUN,
    ] {
        let scratch = rollout_workshop();
        kill_after_saves(&scratch, line);
        let longer = line.replace("tokens 6", "tokens 7");
        scratch
            .run(&format!("{longer} --out out --resume"))
            .refused(&["max_tokens"]);
        assert_resumes_exactly(&scratch, line);
        let [resumed, unbroken] =
            ["out", "unbroken"].map(|name| read_lines(scratch.path(name).join("samples.jsonl")));
        assert!(!resumed.is_empty() && resumed == unbroken);
    }
}

#[cfg(unix)]
#[test]
fn a_write_that_runs_out_of_room_loses_nothing() {
    let scratch = workshop();
    let line = format!("{RUN} --full --save-interval 0");
    let mut child = started(&scratch, &line, 3);
    child.kill().and(child.wait()).unwrap();
    let mut limited = scratch.launcher("sh");
    limited
        .args(["-c", "ulimit -f 60; exec \"$@\"", "sh", ROTARY])
        .args(words(&format!("{line} --out out --resume")));
    Outcome::of(limited.spawn().unwrap()).refused(&["weights.safetensors", "too large"]);
    assert_resumes_exactly(&scratch, &line);
}

#[test]
fn a_chart_that_cannot_be_replaced_ends_no_run() {
    let scratch = workshop();
    kill_after_saves(&scratch, RUN);
    fs::remove_file(scratch.path("out/loss.svg")).unwrap();
    scratch.write("out/loss.svg/in the way", "");
    let done = scratch.run(&format!("{RUN} --out out --resume"));
    assert_says(&done.stderr, &["the chart was not redrawn", "loss.svg"]);
    assert_eq!(done.json()["steps"], 24);
}

#[test]
fn a_refused_run_removes_every_folder_that_it_made() {
    let scratch = workshop();
    fs::create_dir(scratch.path("mine")).unwrap();
    scratch
        .run(&format!("{RUN} --out mine/runs/out --max-memory 1K"))
        .refused(&["memory"]);
    assert_eq!(fs::read_dir(scratch.path("mine")).unwrap().count(), 0);
}

#[test]
fn a_folder_is_used_only_by_its_own_run() {
    let scratch = workshop();
    let mut child = started(&scratch, &RUN.replace("24", "99999"), 1);
    let second = scratch.run(&format!("{RUN} --out out --resume"));
    child.kill().and(child.wait()).unwrap();
    second.refused(&["another run is using"]);
    scratch
        .run(&format!("{RUN} --out out"))
        .refused(&["--resume"]);
    scratch.write("chats.jsonl", r#"{"text": "other data"}"#);
    scratch
        .run(&format!("{RUN} --out out --resume --seed 5"))
        .refused(&["data (tokens)", "seed: 0 then, 5 now", "steps"]);

    scratch
        .run(&format!("{RUN} --out chat --resume"))
        .refused(&["being read"]);
    scratch.write("mine/thesis.txt", "precious");
    scratch
        .run(&format!("{RUN} --out mine --resume"))
        .refused(&["thesis.txt"]);
    assert_eq!(fs::read_dir(scratch.path("mine")).unwrap().count(), 1);
}
