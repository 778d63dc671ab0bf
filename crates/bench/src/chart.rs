//! Charts as SVG.

use plotters::prelude::*;

const SIZE: (u32, u32) = (520, 300);
const LEGEND_ROW: u32 = 18;
const LONGEST_NAME: usize = 64;
/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(90, 90, 90),
];

pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

#[derive(Clone, Copy)]
pub enum Kind<'a> {
    /// Against a count, with a dot at each point.
    Counts(&'a str),
    Timeline,
    /// A group of bars for each of these, at 0, 1 and so on.
    Bars(&'a [&'a str]),
}

pub fn draw(title: &str, kind: Kind, series: &[Series]) -> anyhow::Result<String> {
    let mut svg = String::new();
    let whole =
        SVGBackend::with_string(&mut svg, (SIZE.0, SIZE.1 + LEGEND_ROW * series.len() as u32)).into_drawing_area();
    whole.fill(&WHITE)?;
    let (area, legend) = whole.split_vertically(SIZE.1);
    let points = || series.iter().flat_map(|series| &series.points);
    let (right, top) = points().fold((0.0, 1e-9), |(right, top): (f64, f64), (x, y)| (right.max(*x), top.max(*y)));
    let (across, axis) = match kind {
        Kind::Counts(axis) => (0.0..right + 0.5, axis),
        Kind::Timeline => (0.0..right, "seconds"),
        Kind::Bars(groups) => (-0.5..groups.len() as f64 - 0.5, ""),
    };
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 20))
        .margin(10)
        .x_label_area_size(40)
        .y_label_area_size(56)
        .build_cartesian_2d(across, 0.0..top * 1.08)?;
    let number = |value: &f64| format!("{}", (value * 1e4).round() / 1e4);
    let x_label = |x: &f64| match kind {
        Kind::Timeline => number(x),
        _ if (x - x.round()).abs() > 1e-6 => String::new(),
        Kind::Counts(_) => number(x),
        Kind::Bars(groups) => groups.get(x.round() as usize).unwrap_or(&"").to_string(),
    };
    let mut mesh = chart.configure_mesh();
    mesh.disable_x_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .y_labels(6)
        .label_style(("sans-serif", 15));
    mesh.x_desc(axis).x_label_formatter(&x_label).y_label_formatter(&number).draw()?;

    for ((place, Series { name, points }), colour) in (0..).zip(series).zip(COLOURS.iter().cycle()) {
        if let Kind::Bars(_) = kind {
            let (width, left) = (0.8 / series.len() as f64, 0.8 * f64::from(place) / series.len() as f64 - 0.4);
            chart.draw_series(
                points
                    .iter()
                    .map(|(x, y)| Rectangle::new([(x + left, 0.0), (x + left + 0.9 * width, *y)], colour.filled())),
            )?;
        } else {
            let dot = if let Kind::Timeline = kind { 0 } else { 3 };
            chart.draw_series(
                LineSeries::new(points.iter().copied(), colour.filled().stroke_width(2)).point_size(dot),
            )?;
        }
        let row = place * LEGEND_ROW as i32;
        legend.draw(&Rectangle::new([(66, row + 1), (78, row + 11)], colour.filled()))?;
        legend.draw(&Text::new(
            name.chars().take(LONGEST_NAME).collect::<String>(),
            (84, row + 1),
            ("sans-serif", 15),
        ))?;
    }
    whole.present()?;
    drop((chart, area, legend, whole));
    Ok(svg)
}
