//! The program's contract: streams, exit statuses, JSON fields and help.

use std::io::Write;
use std::process::Stdio;

use rotary_lm::Backend;

use crate::program::*;
use crate::support::*;

fn with_input(scratch: &Scratch, line: &str, input: &str) -> Outcome {
    let mut child = scratch.command(line).stdin(Stdio::piped()).spawn().unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    Outcome::of(child).ok()
}

#[test]
fn generate_and_chat_put_the_answer_alone_on_stdout() {
    let scratch = Scratch::new();
    let cases = cases("answers.jsonl");
    scratch.model("chat");
    let expected = format!("{}\n", text(&cases[0]["text"]));
    let plain = with_input(&scratch, "generate -m chat --compute f32 -n 12", "yes");
    assert_eq!(plain.stdout, expected);
    assert_says(&plain.stderr, &["running on"]);
    assert_eq!(
        with_input(
            &scratch,
            "chat -m chat --compute f32 -n 12",
            "yes\n\n/reset\nyes\n"
        )
        .stdout,
        expected.repeat(2)
    );

    let answer = scratch
        .run("generate -m chat --compute f32 -n 12 -p yes --json")
        .json();
    assert!(
        ["text", "tokens", "prompt_tokens"]
            .iter()
            .all(|&key| answer[key] == cases[0][key])
    );
    assert!(answer["finish_reason"] == "length" && list::<f32>(&answer["logprobs"]).len() == 12);
    assert!(
        ["prefill", "decode"]
            .iter()
            .all(|kind| answer[format!("{kind}_tokens_per_second")].as_f64() > Some(0.0))
    );

    scratch.write(
        "prompts.jsonl",
        String::from_iter(
            cases
                .iter()
                .step_by(2)
                .map(|case| format!("{{\"prompt\": {}}}\n", case["prompt"])),
        ),
    );
    let answers = scratch
        .run("generate -m chat --compute f32 -n 12 --prompts prompts.jsonl --batch-size 2 --json")
        .json();
    assert!((0..3).all(|i| answers["results"][i]["tokens"] == cases[2 * i]["tokens"]));
}

#[test]
fn failures_exit_with_1_and_wrong_usage_with_2() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("bad.toml", "[training]\nstepz = 3\n");
    for (line, words) in [
        ("generate -m chat", ["prompt is empty", "-p"]),
        ("generate -m nowhere -p a", ["nowhere", "no such folder"]),
        ("generate -m no/where -p a", ["no/where", "offline"]),
        ("generate -m chat -p a --top-p 7", ["top-p", "7"]),
        (
            "generate -m chat -p a --rope-scale 2",
            ["--rope-scale", "--rope-scaling"],
        ),
        ("generate -m chat -p a --device 9", ["device", "9"]),
        (
            "perplexity -m chat --data absent.txt",
            ["absent.txt", "os error 2"],
        ),
        (
            "train --config bad.toml --data a --out b",
            ["line 2", "`steps`"],
        ),
    ] {
        scratch.run(line).refused(&words);
    }
    for line in [
        "generate",
        "generate -m chat --dtype q3",
        "finetune -m chat --data a --out b --full --lora-rank 2",
    ] {
        assert_eq!(scratch.run(line).status, Some(2));
    }
}

#[test]
fn backends_are_named_chosen_or_explained() {
    let scratch = Scratch::new();
    scratch.model("chat");
    for backend in [
        Backend::Flex,
        Backend::NdArray,
        Backend::Wgpu,
        Backend::Tch,
        Backend::Cuda,
    ] {
        let outcome = scratch.run(&format!(
            "generate -m chat -p yes -n 1 --backend {backend} --dtype q8"
        ));
        match backend {
            _ if !Backend::compiled().contains(&backend) => {
                outcome.refused(&[&format!("--features {backend}")])
            }
            Backend::Tch => outcome.refused(&["running on tch", "no q8 weights"]),
            _ => assert_says(&outcome.ok().stderr, &[&format!("running on {backend}")]),
        }
    }
    let auto = Backend::Auto.open().unwrap();
    assert!(auto.is_gpu || auto.backend == Backend::compiled()[0]);
}

#[cfg(all(feature = "wgpu", feature = "flex", target_os = "linux"))]
#[test]
fn auto_says_why_it_passed_over_a_gpu_backend() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let without_drivers = |flags: &str| {
        let mut command = scratch.command(&format!("generate -m chat -p yes -n 1 {flags}"));
        for name in ["VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES"] {
            command.env(name, scratch.path("no driver.json"));
        }
        Outcome::of(command.spawn().unwrap()).ok().stderr
    };
    let reason = "wgpu found no adapter";
    assert_says(&without_drivers("--backend auto"), &[reason, "running on"]);
    for flags in ["--backend auto --device cpu", "--backend flex"] {
        assert!(!without_drivers(flags).contains("wgpu"), "{flags}");
    }
}

#[cfg(feature = "wgpu")]
#[test]
fn a_gpu_that_wgpu_lacks_is_refused_with_the_one_that_it_has() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch
        .run("generate -m chat -p yes --backend wgpu --device 99")
        .refused(&["no device \"99\"", "its default is"]);
}

#[cfg(all(feature = "wgpu", target_os = "linux"))]
#[test]
fn cubecl_caches_in_the_users_folder_and_not_in_a_cargo_project() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("Cargo.toml", "");
    scratch
        .run("generate -m chat -p yes -n 1 --backend wgpu")
        .ok();
    assert!(scratch.path("cache home/cubecl/default.db").exists());
    assert!(!scratch.path("target").exists());
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_does_not_run_as_one_of_several_ranks() {
    let scratch = Scratch::new();
    let child = scratch
        .command("train --data a --out b")
        .env("OMPI_COMM_WORLD_SIZE", "2")
        .spawn()
        .unwrap();
    Outcome::of(child).refused(&["2 ranks", "--features mpi"]);
}

#[test]
fn a_closed_pipe_ends_generation_quietly() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let mut child = scratch
        .command("generate -m chat -p yes --ignore-eos -n 9999999 --temperature 2")
        .spawn()
        .unwrap();
    drop(child.stdout.take());
    assert!(!Outcome::of(child).ok().stderr.contains("error"));
}

#[test]
fn stock_configs_and_made_tokenizers_need_no_files() {
    let scratch = Scratch::new();
    scratch.write("a.txt", prose(200));
    let line = "train --config tiny --data a.txt --out out --steps 1 --batch-size 1 --seq-len 4 --valid-fraction 0";
    let report = scratch
        .run(&format!(
            "{line} --tokenizer bpe:270 --rope-base 500 --save-dtype bf16 --json"
        ))
        .json();
    assert!(
        report["steps"] == 1 && report["resumed_from_step"] == 0 && report["valid_loss"].is_null()
    );
    let summary = scratch.run("inspect -m out --json").json();
    assert!(
        summary["vocab_size"] == 270
            && summary["rope_base"] == 500.0
            && summary["stored_dtype"] == "bf16"
    );
}

#[test]
fn every_verb_has_an_example_and_completions() {
    let scratch = Scratch::new();
    let script = scratch.run("completions bash").ok().stdout;
    for verb in [
        "generate",
        "chat",
        "perplexity",
        "train",
        "finetune",
        "merge",
        "context",
        "passkey",
        "inspect",
    ] {
        assert_says(
            &scratch.run(&format!("{verb} --help")).ok().stdout,
            &[&format!("Example:\n  rotary {verb} ")],
        );
        assert_says(&script, &[verb]);
    }
}

#[test]
fn piped_text_comes_before_the_prompt() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let line = "generate -m chat -n 1 --json -p why";
    assert_eq!(
        with_input(&scratch, line, "notes\r\n").json()["prompt"],
        "notes\n\nwhy"
    );
    assert_eq!(with_input(&scratch, line, "").json()["prompt"], "why");

    // A pipe that stays open and says nothing.
    let with_silent_pipe = |flag: &str| {
        let mut command = scratch.command(&format!("{line} {flag}"));
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        let _open = child.stdin.take();
        Outcome::of(child)
    };
    assert_eq!(with_silent_pipe("--no-stdin").json()["prompt"], "why");
    if cfg!(unix) {
        with_silent_pipe("").refused(&["--stdin", "--no-stdin"]);
    }
}

#[test]
fn control_codes_in_data_and_names_are_shown_as_text() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write(
        "a.jsonl",
        r#"{"prompt": "\u001b[31m\u009b", "completion": "x", "\u001b]0;": 1}"#,
    );
    for line in [
        "finetune -m chat --data a.jsonl --out out --dry-run",
        "finetune -m chat --data a.jsonl --out out --dry-run --json",
        "generate -m chat --prompts a.jsonl -n 1",
        "perplexity -m chat --data \u{1b}[31m.txt",
    ] {
        let Outcome { stdout, stderr, .. } = scratch.run(line);
        let all = stdout + &stderr;
        assert!(
            all.contains("\\u001b[31m") && !all.contains(['\u{1b}', '\u{9b}']),
            "{all}"
        );
    }
}

#[test]
fn the_help_of_train_states_the_defaults_of_its_config() {
    let help = Scratch::new().run("train --help").ok().stdout;
    let words = Vec::from_iter(help.split_whitespace()).join(" ");
    assert_says(
        &words,
        &["at once [default: the config's, which in tiny is 12]"],
    );
}

#[test]
fn a_lone_run_can_ignore_a_launchers_variables() {
    let scratch = Scratch::new();
    scratch.write("a.txt", prose(50));
    let mut command =
        scratch.command("train --data a.txt --out out --steps 1 --batch-size 1 --alone --json");
    let child = command.env("SLURM_STEP_NUM_TASKS", "4").spawn().unwrap();
    assert_eq!(Outcome::of(child).json()["steps"], 1);
}

#[cfg(all(target_os = "linux", not(feature = "tch")))]
#[test]
fn a_run_that_exceeds_ulimit_is_refused_beforehand() {
    let scratch = Scratch::new();
    scratch.write("a.txt", prose(50));
    scratch.write("big.toml", "[model]\nlayers = 20\nwidth = 1024\nheads = 8");
    let mut limited = scratch.launcher("sh");
    limited.args(["-c", "ulimit -v 4000000; exec \"$@\"", "sh", ROTARY]);
    limited.args(words(
        "train --config big.toml --data a.txt --out out --threads 1",
    ));
    Outcome::of(limited.spawn().unwrap()).refused(&["needs about 4.1 GiB of memory"]);
}
