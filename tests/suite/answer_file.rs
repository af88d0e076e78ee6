//! `generate --prompts FILE --out FILE`

use std::cell::Cell;
use std::fs;

use calamine::{Data, Reader, Xlsx};
use rotary_lm::{AnswerOptions, Engine, EngineConfig, Error, LoadOptions, Task, Watcher};
use rust_xlsxwriter::{Format, Workbook};
use serde_json::json;

use crate::serve::scripted::{TEMPLATE, scripted};
use crate::support::*;

/// Interrupts once so many answers are done.
struct StopsAfter(u64, Cell<u64>);

impl Watcher for StopsAfter {
    fn advance(&self, _: Task, done: u64, _: u64, _: &str) {
        self.1.set(done);
    }

    fn interrupted(&self) -> bool {
        self.1.get() >= self.0
    }
}

fn engine(scratch: &Scratch) -> Engine {
    let model = load(&LoadOptions::new(scratch.path("chat")));
    Engine::new(&model, EngineConfig::for_batches(1)).unwrap()
}

#[test]
fn a_workbook_comes_back_with_its_cells_and_the_answers() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let mut workbook = Workbook::new();
    let sheet = workbook.add_worksheet();
    sheet
        .write(0, 0, "Inbox")
        .unwrap()
        .write_row(2, 1, ["Code", "Prompt", "Answer", "Paid"])
        .unwrap();
    for (row, prompt) in [(3, "=yes"), (4, ""), (6, "sea\nsalt")] {
        sheet
            .write_with_format(row, 1, row, &Format::new().set_num_format("000"))
            .unwrap();
        sheet
            .write_row(row, 2, [prompt, "007"])
            .unwrap()
            .write(row, 4, true)
            .unwrap();
    }
    workbook.save(scratch.path("in.xlsx")).unwrap();
    let generate = "generate -m chat --prompts in.xlsx --choices =a,=b";
    let shown = scratch.run(&format!("{generate} --json")).json();
    scratch.run(&format!("{generate} --out new/out.xlsx")).ok();

    let mut written: Xlsx<_> = calamine::open_workbook(scratch.path("new/out.xlsx")).unwrap();
    assert!(written.worksheet_formula("Sheet1").unwrap().is_empty());
    let cells = written.worksheet_range("Sheet1").unwrap();
    let rows = Vec::from_iter(cells.rows());
    assert_eq!(
        rows[0],
        [
            "Code",
            "Prompt",
            "Answer",
            "Paid",
            "model_answer",
            "confidence"
        ]
    );
    assert_eq!(rows.len(), 4);
    for (index, code, prompt) in [(0, 3.0, "=yes"), (2, 6.0, "sea\nsalt")] {
        let own = &shown["results"][index];
        let (answer, confidence) = (text(&own["text"]), own["confidence"].as_f64().unwrap());
        let expected: [Data; 6] = [
            code.into(),
            prompt.into(),
            "007".into(),
            true.into(),
            answer.into(),
            confidence.into(),
        ];
        assert_eq!(rows[1 + index], expected);
    }
    assert_eq!(rows[2][4..], [Data::Empty, Data::Empty]);
    let again = scratch
        .run("generate -m chat --prompts new/out.xlsx -n 1 --json")
        .json();
    assert_eq!(again["results"][2]["Code"], "006");

    let before = fs::read(scratch.path("in.xlsx")).unwrap();
    for (out, words) in [
        ("in.xlsx", "exists"),
        ("new/out.xlsx", "exists"),
        ("out.txt", ".csv, .xlsx or .jsonl"),
    ] {
        scratch
            .run(&format!("{generate} --out {out}"))
            .refused(&[out, words]);
    }
    assert_eq!(fs::read(scratch.path("in.xlsx")).unwrap(), before);
    assert_eq!(fs::read_dir(scratch.path("new")).unwrap().count(), 1);
}

#[test]
fn an_interrupted_call_goes_on_and_gives_the_same_file() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let prompts = scratch.write("prompts.txt", "yes\nno\nsea\n");
    let mut options = AnswerOptions::default();
    options.samples = Some(2);
    options.sampling.max_tokens = Some(4);
    let (out, partial) = (scratch.path("out.jsonl"), scratch.path("out.jsonl.partial"));
    let mut engine = engine(&scratch);
    let stopped = engine.answer_file(&prompts, &out, &options, &StopsAfter(3, 0.into()));
    assert!(matches!(stopped, Err(Error::Interrupted)) && !out.exists());

    // A kill has left half a line.
    let kept = fs::read_to_string(&partial).unwrap() + "{\"answer\":\"ha";
    fs::write(&partial, &kept).unwrap();
    let other_prompts = scratch.write("other.txt", "yes\nno\nsalt\n");
    assert_refused(
        engine.answer_file(other_prompts, &out, &options, &()),
        &["out.jsonl.partial"],
    );
    let mut longer = options.clone();
    longer.sampling.max_tokens = Some(5);
    assert_refused(
        engine.answer_file(&prompts, &out, &longer, &()),
        &["out.jsonl.partial"],
    );
    assert_eq!(fs::read_to_string(&partial).unwrap(), kept);

    let report = engine.answer_file(&prompts, &out, &options, &()).unwrap();
    assert!((report.answers, report.resumed) == (6, 3) && !partial.exists());
    options.sampling.seed = Some(report.seed);
    engine
        .answer_file(&prompts, scratch.path("whole.jsonl"), &options, &())
        .unwrap();
    let lines = read_lines(&out);
    assert_eq!(lines, read_lines(scratch.path("whole.jsonl")));
    assert_eq!(
        [&lines[3]["prompt"], &lines[3]["sample"]],
        [&json!("no"), &json!(2)]
    );
    assert!(
        lines
            .chunks(2)
            .any(|pair| pair[0]["answer"] != pair[1]["answer"])
    );
}

#[test]
fn saved_answers_become_columns_and_no_cell_is_a_formula() {
    let scratch = scripted(&["sea"], TEMPLATE, false);
    let prompts = scratch.write(
        "in.csv",
        "Title\n\nprompt;Note\na;-5\nb;+cmd|x\nc;\"x,y\"\n",
    );
    let (out, partial) = (
        scratch.path("answers.csv"),
        scratch.path("answers.csv.partial"),
    );
    let mut engine = engine(&scratch);
    let options = AnswerOptions::default();
    engine
        .answer_file(&prompts, &out, &options, &StopsAfter(1, 0.into()))
        .unwrap_err();
    let job = read_lines(&partial)[0]["job"].clone();
    let saved = fs::read_to_string(fixture("labelled/answers.csv.partial")).unwrap();
    fs::write(partial, saved.replace("JOB", text(&job))).unwrap();

    assert_eq!(
        engine
            .answer_file(&prompts, &out, &options, &())
            .unwrap()
            .seed,
        7
    );
    let expected = [
        "\u{FEFF}prompt,Note,answer,model_Note,to.n,to.id",
        "a,-5,'=1+1,,,",
        r#"b,"'+cmd|x","{""Note"": ""@x"", ""to"": {""n"": -2, ""id"": 89014103211118510720}}",'@x,-2,89014103211118510720"#,
        "c,\"x,y\",sea,,,",
    ];
    assert_eq!(
        Vec::from_iter(fs::read_to_string(out).unwrap().lines()),
        expected
    );
}

#[test]
fn json_lines_teach_the_new_answer_to_the_prompt_that_got_it() {
    let scratch = scripted(&["sea"], TEMPLATE, false);
    let turn = |role: &str, content: &str| json!({"role": role, "content": content});
    let chat = [
        turn("user", "a"),
        turn("assistant", "old"),
        turn("user", "b"),
        turn("assistant", "old"),
    ];
    let cases = [
        (json!({"id": 1, "prompt": "b"}), "", true),
        (json!({"text": "b", "label": "no"}), "", false),
        (json!({"Ask": "b"}), "--columns prompt=Ask", true),
        (
            json!({"Ask": "b"}),
            "--prompt-format <{Ask}> --system S",
            true,
        ),
        (json!({"prompt": "b", "completion": "old"}), "", true),
        (json!({"question": "b", "answer": "old"}), "", true),
        (
            json!({"instruction": "a", "input": "b", "output": "old", "history": [["c", "old"]]}),
            "",
            false,
        ),
        (json!({"messages": chat}), "", false),
    ];
    for (index, (row, flags, keeps_names)) in cases.into_iter().enumerate() {
        scratch.write("in.jsonl", row.to_string());
        let generate = format!("generate -m chat --prompts in.jsonl {flags}");
        scratch.run(&format!("{generate} --out {index}.jsonl")).ok();
        let written = &read_lines(scratch.path(&format!("{index}.jsonl")))[0];
        for (key, value) in row.as_object().unwrap() {
            let renamed = written
                .get(format!("record_{key}"))
                .filter(|_| !keeps_names);
            assert_eq!(renamed.unwrap_or(&written[key]), value, "{written}");
        }

        let mut asked = scratch.run(&format!("{generate} --json")).json()["results"][0].take();
        let plan = scratch
            .run(&format!(
                "finetune -m chat --data {index}.jsonl --out run --dry-run --json"
            ))
            .json();
        let example = &plan["examples"][0];
        let prompt: Vec<u32> = list(&asked["prompt_tokens"].take());
        // The script's one token for "sea" is not what the tokenizer makes of that.
        let end = *list::<u32>(&asked["tokens"]).last().unwrap();
        let answer = [&b"sea".map(u32::from)[..], &[end]].concat();
        assert_eq!(
            example["tokens"],
            json!([&prompt[..], &answer].concat()),
            "{written}"
        );
        let targets: Vec<bool> = list(&example["targets"]);
        assert_eq!(
            targets.iter().filter(|&&is_target| is_target).count(),
            answer.len(),
            "{written}"
        );
    }
}
