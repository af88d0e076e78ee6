//! Line charts as SVG.

use derive_new::new;
use itertools::Itertools;
use plotters::coord::Shift;
use plotters::element::DashedPathElement;
use plotters::prelude::*;

use crate::error::{Result, invalid};

/// Okabe and Ito's colours, which stay apart under colour blindness.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(40, 40, 40),
];
const FAINT: RGBColor = RGBColor(190, 190, 190);
const PLOT: (u32, u32) = (700, 380);
const LEGEND: u32 = 190;

pub(crate) struct Series {
    pub(crate) name: String,
    /// The same number gives the same colour in every chart. Lines without one are thin and grey,
    /// and share one entry of the legend.
    pub(crate) colour: Option<usize>,
    pub(crate) points: Vec<(f64, f64)>,
}

#[derive(Default, new)]
pub(crate) struct Chart {
    pub(crate) x_label: &'static str,
    pub(crate) y_label: &'static str,
    pub(crate) series: Vec<Series>,
    #[new(default)]
    pub(crate) log_y: bool,
    /// A named dashed line across the chart, at this x or at this y.
    #[new(default)]
    pub(crate) x_mark: Option<(f64, &'static str)>,
    #[new(default)]
    pub(crate) y_mark: Option<(f64, &'static str)>,
}

impl Chart {
    pub(crate) fn svg(&self) -> Result<String> {
        Self::stacked_svg(std::slice::from_ref(self))
    }

    /// One picture, with each chart under the one before.
    pub(crate) fn stacked_svg(charts: &[Self]) -> Result<String> {
        let mut svg = String::new();
        let size = (PLOT.0 + LEGEND, PLOT.1 * charts.len() as u32);
        let mut draw = || -> Result<(), Box<dyn std::error::Error>> {
            let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
            root.fill(&WHITE)?;
            for (chart, area) in charts.iter().zip(root.split_evenly((charts.len(), 1))) {
                chart.draw(&area)?;
            }
            Ok(root.present()?)
        };
        draw().map_err(|error| invalid!("cannot draw the chart: {error}"))?;
        Ok(svg)
    }

    fn draw(
        &self,
        area: &DrawingArea<SVGBackend, Shift>,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let scale = |y: f64| if self.log_y { y.log10() } else { y };
        let shown = |series: &Series| -> Vec<(f64, f64)> {
            let points = series.points.iter().map(|&(x, y)| (x, scale(y)));
            points.filter(|(_, y)| y.is_finite()).collect()
        };
        let (xs, mut ys): (Vec<f64>, Vec<f64>) = self.series.iter().flat_map(shown).unzip();
        ys.extend(self.y_mark.map(|(y, _)| scale(y)));
        let x_range = 0.0..xs.into_iter().fold(1.0, f64::max);
        let y_range = padded(&ys);

        let (plot, legend) = area.split_horizontally(PLOT.0);
        let mut chart = ChartBuilder::on(&plot)
            .margin(14)
            .x_label_area_size(46)
            .y_label_area_size(78)
            .build_cartesian_2d(x_range.clone(), y_range.clone())?;
        let font = ("sans-serif", 17);
        let y_text = |y: &f64| match self.log_y {
            true if y.fract().abs() < 1e-9 => short(10_f64.powf(*y)),
            // An axis of a decade or two would have too few labels otherwise.
            true if y_range.end - y_range.start < 2.0 => format!("{:.1}", 10_f64.powf(*y)),
            true => String::new(),
            false => short(*y),
        };
        chart
            .configure_mesh()
            .x_desc(self.x_label)
            .y_desc(self.y_label)
            .label_style(font)
            .x_labels(9)
            .y_labels(8)
            .x_label_formatter(&|x| short(*x))
            .y_label_formatter(&y_text)
            .light_line_style(TRANSPARENT)
            .bold_line_style(BLACK.mix(0.08))
            .draw()?;

        let vertical = self
            .x_mark
            .map(|(x, name)| ([(x, y_range.start), (x, y_range.end)], name));
        let horizontal = self
            .y_mark
            .map(|(y, name)| ([(x_range.start, scale(y)), (x_range.end, scale(y))], name));
        let mut line = 0;
        let mut key = |name: &str| {
            line += 1;
            let y = 6 + 22 * line;
            legend
                .draw_text(name, &font.into_text_style(&legend), (38, y - 6))
                .map(|()| [(6, y), (30, y)])
        };
        let faint = Vec::from_iter(self.series.iter().filter(|series| series.colour.is_none()));
        for series in &faint {
            chart.draw_series(LineSeries::new(shown(series), FAINT))?;
        }
        for series in &self.series {
            let Some(colour) = series.colour else {
                continue;
            };
            let style = COLOURS[colour % COLOURS.len()].stroke_width(2);
            chart.draw_series(LineSeries::new(shown(series), style))?;
            if series.points.len() <= 12 {
                let dot = |point| Circle::new(point, 3, style.filled());
                chart.draw_series(shown(series).into_iter().map(dot))?;
            }
            legend.draw(&PathElement::new(key(&series.name)?, style.stroke_width(3)))?;
        }
        if let Some(first) = faint.first() {
            let name = match faint.len() {
                1 => first.name.clone(),
                count => format!("{count} others"),
            };
            legend.draw(&PathElement::new(key(&name)?, FAINT))?;
        }
        for (ends, name) in vertical.into_iter().chain(horizontal) {
            chart.draw_series(DashedLineSeries::new(ends, 5, 4, BLACK.mix(0.6).into()))?;
            legend.draw(&DashedPathElement::new(key(name)?, 5, 4, BLACK.mix(0.6)))?;
        }
        Ok(())
    }
}

fn padded(values: &[f64]) -> std::ops::Range<f64> {
    let extremes = values.iter().copied().minmax();
    let (low, high) = extremes.into_option().unwrap_or((0.0, 1.0));
    let margin = ((high - low) * 0.05).max(1e-3 * high.abs().max(1.0));
    low - margin..high + margin
}

fn short(value: f64) -> String {
    let (value, unit) = match value.abs() {
        1e6.. => (value / 1e6, "M"),
        1e5.. => (value / 1e3, "k"),
        _ => (value, ""),
    };
    // Adding zero turns minus zero into zero.
    format!("{}{unit}", (value * 1e4).round() / 1e4 + 0.0)
}
