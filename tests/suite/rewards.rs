//! GRPO's rewards: checks, their faults, and what a run says about them.

use std::fs;

use rotary_lm::eval::Check;
use rotary_lm::{LoadOptions, ObjectiveKind, Record, Start, TrainJob};

use crate::rollouts::{GRPO_RUN, named_metric, rollout_workshop};
use crate::support::*;
use crate::training::metric;

#[test]
fn a_closure_is_learnt_and_validation_is_its_mean() {
    let scratch = Scratch::new();
    let prompts = (0..20).map(|n| Record::prompt(format!("say {n}")));
    let start = Start::Full(LoadOptions::new(scratch.model("chat")));
    let mut job = TrainJob::from_records(start, prompts, scratch.path("out"));
    let settings = &mut job.config.training;
    settings.objective = ObjectiveKind::Grpo;
    settings.checks = vec![Check::new(|attempt| {
        attempt.answer.chars().filter(char::is_ascii_digit).count() as f64
    })];
    settings.max_tokens = Some(4);
    settings.steps = Some(30);
    settings.lr = Some(0.02);
    let report = job.run(&device(), &()).unwrap();
    let reward = report.valid_metrics.get("reward").unwrap();
    assert_eq!(report.valid_loss, Some(-reward));
    assert!(reward > 2.0 - report.first_valid_loss.unwrap(), "{report}");
    let entropy = named_metric(&job.out, "entropy");
    assert!(entropy[29] < entropy[0]);
    let chart = fs::read_to_string(job.out.join("loss.svg")).unwrap();
    assert_says(&chart, &["reward", "answer length", "entropy"]);
}

#[test]
fn equal_rewards_change_no_weight_and_the_run_says_so() {
    let scratch = rollout_workshop();
    let line = GRPO_RUN
        .replace("regex:e", "regex:unlikely")
        .replace("24", "9");
    let outcome = scratch
        .run(&format!("{line} --adapter lora --out out"))
        .ok();
    assert_eq!(outcome.stderr.matches("cannot learn").count(), 1);
    assert_says(
        &outcome.stderr,
        &["16 of the first 16", "--max-tokens", "reward 0.00"],
    );
    assert_eq!(metric(&scratch.path("out"), "grad_norm"), [0.0; 9]);
    let [before, after] = ["lora", "out"].map(|name| folder_tensors(&scratch.path(name)));
    assert_same_tensors(&after, &before, 0.0);
}

#[cfg(unix)]
#[test]
fn a_program_is_started_once_and_its_fault_leaves_a_run_that_resumes() {
    use serde_json::json;

    // It scores by the length of a line, and does what `fault.sh` says at its 20th.
    const PROGRAM: &str = r#"echo >> starts; n=0
while read -r line; do
    n=$((n + 1)); printf '%s\n' "$line" >> seen.jsonl
    [ $n = 20 ] && . ./fault.sh
    echo $((${#line} % 3))
done
echo > ended"#;
    for (fault, words) in [
        ("exit", "ended with no score"),
        ("echo inf", "\"inf\""),
        ("echo 1", "more lines"),
    ] {
        let scratch = rollout_workshop();
        scratch.write("check.sh", PROGRAM);
        scratch.write("fault.sh", fault);
        scratch.write("sums.csv", "prompt,answer,Level\n1+1,2,easy\n");
        let run = |out: &str| {
            let line = format!(
                "finetune -m chat --data sums.csv --objective grpo --samples 4 --max-tokens 6 --steps 4 --resume --out {out}"
            );
            let mut command = scratch.command(&line);
            crate::program::Outcome::of(
                command
                    .args(["--check", "command:sh check.sh"])
                    .spawn()
                    .unwrap(),
            )
        };
        run("out").refused(&[words, "saved at step 2", "--resume"]);
        assert_eq!(fs::read(scratch.path("starts")).unwrap(), b"\n");
        let seen = &read_lines(scratch.path("seen.jsonl"))[0];
        let record = json!({"prompt": "1+1", "answer": "2", "Level": "easy"});
        assert_eq!(
            [&seen["prompt"], &seen["expected"], &seen["record"]],
            [&json!("1+1"), &json!("2"), &record]
        );

        scratch.write("fault.sh", "");
        let [resumed, unbroken] = ["out", "unbroken"].map(|name| {
            run(name).ok();
            folder_tensors(&scratch.path(name))
        });
        assert_same_tensors(&resumed, &unbroken, 0.0);
        assert!(scratch.path("ended").exists());
    }
}

#[test]
fn evaluate_repeats_the_reward_on_the_held_out_prompts() {
    let scratch = rollout_workshop();
    let report = scratch.run(&format!("{GRPO_RUN} --out out")).json();
    let found = scratch
        .run("evaluate --adapter out --check regex:e --max-tokens 6 --compute f32 --json")
        .json();
    assert_eq!(found["records"], 3);
    assert_eq!(found["score"], report["valid_metrics"]["reward"]);
}

#[test]
fn settings_that_cannot_work_are_refused_before_anything_is_written() {
    let scratch = rollout_workshop();
    for (flags, words) in [
        ("--objective grpo", &["--check"][..]),
        ("--check json", &["--check", "--objective grpo"]),
        (
            "--objective grpo --check json --samples 1",
            &["--samples", "at least 2"],
        ),
        (
            "--objective grpo --check json --check-weights 1,2",
            &["--check-weights"],
        ),
        ("--objective grpo --check json --beta=-1", &["--beta"]),
        (
            "--objective grpo --check json --seq-len 4",
            &["longer than", "--skip-long"],
        ),
        ("--objective grpo --check exact", &["record 1", "no answer"]),
        (
            "--objective grpo --check command:./missing",
            &["cannot be started"],
        ),
        #[cfg(unix)]
        (
            "--objective grpo --check command:true --max-tokens 2",
            &["ended with no score"],
        ),
        ("--objective distill", &["--teacher"]),
        ("--objective sft --teacher chat", &["--teacher"]),
    ] {
        let line = format!("finetune -m chat --data prompts.txt --out out {flags}");
        scratch.run(&line).refused(words);
        assert!(!scratch.path("out").exists());
    }
}
