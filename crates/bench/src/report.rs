//! Results as one HTML page that needs no other file, and runs no script.

use maud::{DOCTYPE, PreEscaped, html};

use crate::chart::{Kind, Series, draw};
use crate::results::{Epoch, Moment, Results, Run, mean};

const STYLE: &str = "body { font: 15px/1.5 sans-serif; color: #222; background: white; max-width: 1080px; margin: 2em auto; padding: 0 1em }
svg { max-width: 100%; height: auto; vertical-align: top; margin-bottom: 1em }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
th, td { padding: 2px 10px; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere; min-width: 10em }";

type Setting = fn(&Run) -> u64;

fn average(run: &Run, value: fn(&Epoch) -> f64) -> f64 {
    mean(run.epochs.iter().map(value)).unwrap_or(0.0)
}

fn varies(runs: &[Run], setting: Setting) -> bool {
    runs.windows(2).any(|pair| setting(&pair[0]) != setting(&pair[1]))
}

/// The target, with those of its settings that tell it from other runs and are not on an axis.
fn name(run: &Run, runs: &[Run], axis: &str) -> String {
    let settings: [(&str, Setting); 2] = [("accelerators", |run| run.num_accelerators), ("workers", |run| run.workers)];
    let telling = settings.into_iter().filter(|(word, setting)| *word != axis && varies(runs, *setting));
    telling.fold(run.target.clone(), |name, (word, setting)| format!("{name}, {word}: {}", setting(run)))
}

fn scaling(runs: &[Run], title: &str, value: fn(&Run) -> f64) -> anyhow::Result<String> {
    let by_workers = varies(runs, |run| run.workers) && !varies(runs, |run| run.num_accelerators);
    let (axis, mut all) = (if by_workers { "workers" } else { "accelerators" }, Vec::<Series>::new());
    for run in runs {
        let (name, point) =
            (name(run, runs, axis), (if by_workers { run.workers } else { run.num_accelerators } as f64, value(run)));
        match all.iter_mut().find(|series| series.name == name) {
            Some(series) => series.points.push(point),
            None => all.push(Series { name, points: vec![point] }),
        }
    }
    all.iter_mut().for_each(|series| series.points.sort_by(|a, b| a.0.total_cmp(&b.0)));
    draw(title, Kind::Counts(axis), &all)
}

fn first_and_later(runs: &[Run], title: &str, value: fn(&Epoch) -> f64) -> anyhow::Result<String> {
    let series = |run: &Run| {
        let figures = [run.epochs.first().map(value), mean(run.epochs.iter().skip(1).map(value))];
        Series {
            name: name(run, runs, ""),
            points: [0.0, 1.0].into_iter().zip(figures.into_iter().flatten()).collect(),
        }
    };
    draw(title, Kind::Bars(&["first epoch", "later epochs"]), &runs.iter().map(series).collect::<Vec<_>>())
}

fn timeline(runs: &[Run], title: &str, value: fn(&Moment) -> f64) -> anyhow::Result<String> {
    let series = |run: &Run| {
        let device = run.device.as_ref()?;
        let points = device.timeline.iter().map(|moment| (moment.seconds, value(moment))).collect();
        Some(Series { name: format!("{} ({})", name(run, runs, ""), device.name), points })
    };
    draw(title, Kind::Timeline, &runs.iter().filter_map(series).collect::<Vec<_>>())
}

pub fn page(results: &Results) -> anyhow::Result<String> {
    let (runs, mut sections) = (&results.runs, Vec::new());
    if results.workload.only_writes() {
        let saving = first_and_later(runs, "Seconds a checkpoint", |epoch| epoch.checkpoint_seconds.iter().sum())?;
        sections.push(("Checkpoints", vec![saving]));
    } else {
        let overall = vec![
            scaling(runs, "Seconds for all epochs", |run| run.epochs.iter().map(|epoch| epoch.seconds).sum())?,
            scaling(runs, "MB/s", |run| average(run, Epoch::mb_per_second))?,
            scaling(runs, "Samples a second", |run| average(run, Epoch::samples_per_second))?,
            scaling(runs, "Accelerator utilization, %", |run| run.metric.train_au_mean_percentage)?,
        ];
        let epochs = vec![
            first_and_later(runs, "Seconds an epoch", |epoch| epoch.seconds)?,
            first_and_later(runs, "Accelerator utilization, %", |epoch| epoch.au_percentage)?,
        ];
        sections.extend([("Whole runs", overall), ("First and later epochs", epochs)]);
    }
    if runs.iter().any(|run| run.device.is_some()) {
        let device = vec![
            timeline(runs, "MB/s read", |moment| moment.read_mb_per_second)?,
            timeline(runs, "MB/s written", |moment| moment.write_mb_per_second)?,
            timeline(runs, "Operations a second", |moment| moment.iops)?,
            timeline(runs, "Latency, ms", |moment| moment.latency_ms)?,
        ];
        sections.push(("The local device, with all that the machine did to it", device));
    }
    let (title, table) = (format!("feedfs bench: {}", results.workload.name), results.table());
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { (title) }
                ul { @for line in results.verdicts().iter().chain(&results.notes) { li { (line) } } }
                @for (heading, charts) in sections {
                    h2 { (heading) }
                    @for chart in charts { (PreEscaped(chart)) }
                }
                h2 { "Every epoch" }
                table {
                    tr { @for heading in &table[0] { th { (heading) } } }
                    @for row in &table[1..] { tr { @for cell in row { td { (cell) } } } }
                }
            }
        }
    };
    Ok(page.into_string())
}
