//! One self-contained HTML page. Every string given to it stays text.

use super::Chart;
use crate::error::Result;

const STYLE: &str = "body{font:16px/1.5 system-ui,sans-serif;color:#222;background:#fff;max-width:920px;margin:2em auto;\
    padding:0 1em}h1{font-size:1.6em}h2{font-size:1.2em;margin-top:1.8em}p{overflow-wrap:anywhere}\
    svg{max-width:100%;height:auto}table{border-collapse:collapse;font-variant-numeric:tabular-nums}\
    td,th{padding:.3em .7em;text-align:right;border-bottom:1px solid #ddd}td:first-child,th:first-child{text-align:left}\
    pre{background:#f3f3f3;padding:.7em 1em;white-space:pre-wrap}";

pub(crate) struct Page(String);

fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

/// From orange at 0 through near white to blue at 1, light enough throughout for dark text.
fn heat_style(value: f64) -> String {
    let (orange, blue) = ([235, 140, 70], [100, 170, 220]);
    let end = if value < 0.5 { orange } else { blue };
    let amount = (2.0 * value - 1.0).abs();
    let [red, green, blue] = end.map(|channel| (245.0 + f64::from(channel - 245) * amount) as u8);
    format!(" style=\"background:rgb({red},{green},{blue});text-align:center\"")
}

impl Page {
    pub(crate) fn new(title: &str) -> Self {
        let head =
            "<meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">";
        let mut page = Self(format!(
            "<!DOCTYPE html>\n<html lang=\"en\">{head}<style>{STYLE}</style>\n"
        ));
        page.element("title", title).element("h1", title);
        page
    }

    pub(crate) fn element(&mut self, tag: &'static str, text: &str) -> &mut Self {
        self.0 += &format!("<{tag}>{}</{tag}>\n", escape(text));
        self
    }

    pub(crate) fn chart(&mut self, title: &str, caption: &str, chart: &Chart) -> Result<()> {
        self.element("h2", title).element("p", caption).0 += &chart.svg()?;
        let faint = chart.series.iter().filter(|line| line.colour.is_none());
        let names = Vec::from_iter(faint.map(|line| line.name.as_str()));
        if names.len() > 1 {
            self.element("p", &format!("In grey: {}.", names.join(", ")));
        }
        Ok(())
    }

    /// The first row is the header. `heat` may give a cell of the other rows a value from 0 to 1 to
    /// be coloured by.
    pub(crate) fn table(
        &mut self,
        rows: &[Vec<String>],
        heat: impl Fn(usize, usize) -> Option<f64>,
    ) {
        self.0 += "<table>\n";
        for (r, row) in rows.iter().enumerate() {
            self.0 += "<tr>";
            for (c, cell) in row.iter().enumerate() {
                let tag = if r == 0 { "th" } else { "td" };
                let value = r.checked_sub(1).and_then(|r| heat(r, c));
                let style = value.map(heat_style).unwrap_or_default();
                self.0 += &format!("<{tag}{style}>{}</{tag}>", escape(cell));
            }
            self.0 += "</tr>\n";
        }
        self.0 += "</table>\n";
    }

    pub(crate) fn finish(self) -> String {
        self.0 + "</html>\n"
    }
}
