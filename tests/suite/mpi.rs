//! Data-parallel training under a real `mpirun`, on this machine's loopback.

use std::process::Child;

use crate::preferences::{DPO_RUN, dpo_workshop};
use crate::program::*;
use crate::resume::{RUN, wait_for_step, workshop};
use crate::rollouts::{DISTILL_RUN, GRPO_RUN, rollout_workshop};
use crate::support::*;
use crate::training::metric;

/// Starts one rank for each line. Each leaves its process id in a file named after its rank.
fn mpirun(scratch: &Scratch, lines: &[&str]) -> Child {
    let mut command = scratch.launcher("mpirun");
    command
        .args([
            "--allow-run-as-root",
            "--oversubscribe",
            "--bind-to",
            "none",
        ])
        .env("OMPI_MCA_oob_tcp_if_include", "lo");
    command
        .env("OMPI_MCA_pml", "ob1")
        .env("OMPI_MCA_btl", "self,tcp")
        .env("OMPI_MCA_btl_tcp_if_include", "lo");
    for (rank, line) in lines.iter().enumerate() {
        command.args((rank > 0).then_some(":"));
        command
            .args([
                "-n",
                "1",
                "sh",
                "-c",
                &format!("echo $$ > pid-{rank}; exec \"$@\""),
                "sh",
                ROTARY,
            ])
            .args(words(line));
    }
    command.spawn().unwrap()
}

fn assert_same_run(scratch: &Scratch, found: &str, expected: &str) {
    let [found, expected] = [found, expected].map(|name| scratch.path(name));
    assert_close(
        &metric(&found, "train_loss"),
        &metric(&expected, "train_loss"),
        1e-4,
        "losses",
    );
    assert_same_tensors(&folder_tensors(&found), &folder_tensors(&expected), 1e-3);
}

/// A step has two rows, so the third of three ranks never has a target.
#[test]
fn two_and_three_ranks_equal_one_process() {
    for kind in ["--full", "--lora-rank 4"] {
        let scratch = workshop();
        let line = format!(
            "{} {kind} --eval-every 2",
            RUN.replace("24", "6").replace("fraction 0", "fraction 0.3")
        );
        scratch.run(&format!("{line} --out 1")).ok();
        for ranks in [2, 3] {
            let outcome = Outcome::of(mpirun(
                &scratch,
                &vec![&*format!("{line} --out {ranks}"); ranks],
            ))
            .ok();
            assert_eq!(
                [
                    outcome.stdout.lines().count(),
                    outcome.stderr.matches("running on").count()
                ],
                [1, 1]
            );
            assert_same_run(&scratch, &ranks.to_string(), "1");
            let [found, expected] =
                [ranks, 1].map(|name| metric(&scratch.path(&name.to_string()), "valid_loss"));
            assert_close(&found, &expected, 1e-4, "validation");
        }
    }
}

#[test]
fn dpo_and_dropout_on_two_ranks_equal_one_process() {
    for kind in ["--full", "--lora-dropout 0.3"] {
        let scratch = dpo_workshop();
        let settings = DPO_RUN.replace("24", "6");
        let pairs = ["a", "b", "c"].map(|prompt| {
            serde_json::json!({"prompt": prompt, "chosen": "yes", "rejected": "no"}).to_string()
        });
        scratch.write("valid.jsonl", pairs.join("\n"));
        let settings = settings.replace("--valid-fraction 0", "--valid valid.jsonl");
        let line = format!("{settings} {kind} --eval-every 3");
        let alone = scratch.run(&format!("{line} --out 1")).json();
        let line = format!("{line} --out 2");
        let together = Outcome::of(mpirun(&scratch, &[&line, &line])).json();
        assert_same_run(&scratch, "2", "1");
        let margins = ["1", "2"].map(|name| metric(&scratch.path(name), "valid_margin"));
        assert_close(&margins[1], &margins[0], 1e-3, "margins");
        assert_eq!(together["valid_accuracy"], alone["valid_accuracy"]);
    }
}

#[test]
fn grpo_and_distillation_on_two_ranks_equal_one_process() {
    for line in [GRPO_RUN, DISTILL_RUN] {
        let scratch = rollout_workshop();
        let line = line.replace("24", "6");
        scratch.run(&format!("{line} --out 1")).ok();
        let line = format!("{line} --out 2");
        Outcome::of(mpirun(&scratch, &[&line, &line])).ok();
        assert_same_run(&scratch, "2", "1");
        let [alone, together] =
            ["1", "2"].map(|name| read_lines(scratch.path(name).join("samples.jsonl")));
        assert_eq!(together, alone);
    }
}

#[test]
fn a_killed_rank_ends_the_job_which_resumes_with_other_numbers_of_ranks() {
    let scratch = workshop();
    let line = format!("{RUN} --save-every 2 --out out --resume");
    for (ranks, step) in [(2, 3), (3, 9)] {
        let job = mpirun(&scratch, &vec![&*line; ranks]);
        wait_for_step(&scratch, step);
        signal(
            std::fs::read_to_string(scratch.path("pid-1"))
                .unwrap()
                .trim()
                .parse()
                .unwrap(),
            "KILL",
        );
        assert_ne!(Outcome::of(job).status, Some(0));
    }
    assert!(scratch.run(&line).json()["resumed_from_step"].as_u64() >= Some(8));
    scratch.run(&format!("{RUN} --out unbroken")).ok();
    assert_same_run(&scratch, "out", "unbroken");
}

#[test]
fn ranks_that_disagree_or_fail_end_the_job_at_the_start() {
    let scratch = workshop();
    let line = format!("{RUN} --out out");
    Outcome::of(mpirun(&scratch, &[&line, &format!("{line} --seed 1")]))
        .refused(&["ranks disagree", "seed: 1 on rank 1"]);
    Outcome::of(mpirun(&scratch, &[&line, &line.replace("chats", "absent")]))
        .refused(&["rank 1", "absent.jsonl"]);
    assert!(!scratch.path("out/run.json").exists());
}
