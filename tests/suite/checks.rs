//! Checks, and the scores of labels, on models whose answers are known.

use rotary_lm::LoadOptions;
use rotary_lm::eval::{Check, EvaluateConfig};
use serde_json::{Value, json};

use crate::program::Outcome;
use crate::serve::scripted::{TEMPLATE, scripted};
use crate::support::*;

/// A model that always answers `16 + 34 = 50`.
fn adding() -> Scratch {
    let scratch = scripted(&["16 + ", "34 = 50"], TEMPLATE, false);
    scratch.write(
        "sums.csv",
        "ID,prompt,completion\n1,a,50\n2,b,5\n3,c,\"#### 50.0\"\n4,d,16 + 34 = 50\n",
    );
    scratch.write("prompts.txt", "a\nb\n");
    scratch
}

fn evaluate(scratch: &Scratch, data: &str, check: &str) -> Outcome {
    let mut command = scratch.command(&format!("evaluate -m chat --data {data} --json"));
    Outcome::of(command.args(["--check", check]).spawn().unwrap())
}

#[test]
fn each_check_scores_what_it_says() {
    let scratch = adding();
    for (check, score) in [
        ("exact", 0.25),
        ("number", 0.75),
        ("contains", 0.75),
        (r"regex:= \d+$", 1.0),
        ("regex:^34", 0.0),
        ("json", 0.0),
    ] {
        let found = evaluate(&scratch, "sums.csv", check).json();
        assert_eq!(
            [&found["score"], &found["exact_match"]],
            [score, 0.25],
            "{check}"
        );
    }
    let found = evaluate(&scratch, "prompts.txt", "regex:50").json();
    assert_eq!(
        [&found["score"], &found["exact_match"]],
        [&json!(1.0), &Value::Null]
    );
    scratch.write("words.csv", "prompt,completion\na,1\nb,fifty\n");
    evaluate(&scratch, "words.csv", "number").refused(&["record 2", "fifty"]);

    let by_id = Check::new(|attempt| text(&attempt.record["ID"]).parse::<f64>().unwrap() / 2.0);
    let model = load(&LoadOptions::new(scratch.path("chat")));
    let config = EvaluateConfig::new().with_check(Some(by_id));
    let evaluation = model
        .evaluate(&scratch.path("sums.csv"), &config, &())
        .unwrap();
    assert_eq!(
        (evaluation.scores.score, evaluation.misses.len()),
        (1.25, 1)
    );
}

#[cfg(unix)]
#[test]
fn a_program_gets_a_line_for_each_answer_and_its_faults_are_named() {
    let scratch = adding();
    scratch.write("my check.sh", "tee -a seen.jsonl | awk '{ print NR / 4 }'");
    assert_eq!(
        evaluate(&scratch, "sums.csv", "command:sh 'my check.sh'").json()["score"],
        0.625
    );
    let seen = read_lines(scratch.path("seen.jsonl"));
    let record = json!({"ID": "2", "prompt": "b", "completion": "5"});
    assert_eq!(seen.len(), 4);
    assert_eq!(
        seen[1],
        json!({"prompt": "b", "answer": "16 + 34 = 50", "expected": "5", "record": record})
    );

    for (command, words) in [
        ("echo 1", &["ended with no score", "\"b\""][..]),
        ("echo nan", &["\"nan\"", "16 + 34 = 50"]),
        ("echo 1 > file", &["\"1 > file\""]),
        ("yes 1", &["more lines"]),
        ("./missing", &["cannot be started"]),
    ] {
        evaluate(&scratch, "sums.csv", &format!("command:{command}")).refused(words);
    }
}

#[test]
fn label_scores_follow_from_the_answers() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let words = Vec::from_iter(prose(40).split_whitespace().map(str::to_owned));
    let expected = |n: usize| ["a", "b", "b", "c", "B "][n % 5];
    let rows = (0..20).map(|n| format!("{} {n},{}\n", words[n].trim_end_matches(','), expected(n)));
    scratch.write(
        "data.csv",
        format!("prompt,completion\n{}", String::from_iter(rows)),
    );
    let flags = "-m chat --choices a,b,d --json";
    let answers = scratch
        .run(&format!("generate {flags} --prompts data.csv"))
        .json();
    let answers = answers["results"].as_array().unwrap().iter().enumerate();
    let mut answers = Vec::from_iter(answers.map(|(n, own)| {
        (
            expected(n).trim().to_lowercase(),
            text(&own["text"]),
            own["confidence"].as_f64().unwrap(),
        )
    }));
    let outcome = scratch.run(&format!("evaluate {flags} --data data.csv"));
    assert_says(
        &outcome.stderr,
        &["4 of the records", "not among the choices", "\"c\""],
    );
    let found = outcome.json();

    for (index, name) in ["a", "b", "d", "c"].into_iter().enumerate() {
        let records = answers.iter().filter(|own| own.0 == name).count();
        let given = answers.iter().filter(|own| own.1 == name).count();
        let right = answers
            .iter()
            .filter(|own| own.0 == name && own.1 == name)
            .count() as f64;
        let (precision, recall) = (right / given.max(1) as f64, right / records.max(1) as f64);
        let label = json!({"name": name, "precision": precision, "recall": recall, "records": records, "answers": given});
        assert_eq!(found["labels"][index], label);
    }
    let commonest = &found["confusions"][0];
    let count = |expected: &str, answer: &str| {
        answers
            .iter()
            .filter(|own| own.0 == expected && own.1 == answer)
            .count()
    };
    let most = answers
        .iter()
        .filter(|own| own.0 != own.1)
        .map(|own| count(&own.0, own.1))
        .max();
    assert_eq!(
        Some(count(
            text(&commonest["expected"]),
            text(&commonest["answer"])
        )),
        most
    );
    assert_eq!(commonest["records"], most.unwrap());

    answers.sort_by(|a, b| a.2.total_cmp(&b.2));
    let deferrals = [0, 1, 2, 4, 6, 10].map(|left| {
        let right = answers[left..].iter().filter(|own| own.0 == own.1).count() as f64;
        json!({"confidence": answers[left].2, "deferred": left as f64 / 20.0, "accuracy": right / (20 - left) as f64})
    });
    assert_eq!(found["deferrals"], json!(deferrals));
}
