//! Reads DLIO's workload files, in the spelling of release 2.0 or of later ones.

use anyhow::{Context, anyhow, ensure};
use serde_json::Value;

use crate::workload::{Checkpoints, Workload};

struct File(Value);

impl File {
    fn get(&self, path: &str) -> Option<&Value> {
        path.split('.').try_fold(&self.0, |section, key| section.get(key)).filter(|value| !value.is_null())
    }

    /// The first of these that is there. A time may be given as a distribution.
    fn number(&self, paths: &[&str]) -> anyhow::Result<Option<f64>> {
        let Some((path, value)) = paths.iter().find_map(|path| Some((path, self.get(path)?))) else { return Ok(None) };
        let value = value.get("mean").unwrap_or(value);
        let number = value.as_f64().or_else(|| value.as_str()?.trim().replace('_', "").parse().ok());
        number.with_context(|| format!("{path} is {value}, which is not a number")).map(Some)
    }

    /// DLIO writes -1 for none.
    fn count(&self, paths: &[&str]) -> anyhow::Result<Option<u64>> {
        Ok(self.number(paths)?.filter(|number| *number > 0.0).map(|number| number.ceil() as u64))
    }

    fn is_on(&self, path: &str) -> Option<bool> {
        self.get(path)
            .map(|value| *value == true || value.as_str().is_some_and(|text| text.eq_ignore_ascii_case("true")))
    }
}

/// The workload, and what it asks for that is not emulated.
pub fn parse(text: &str) -> anyhow::Result<(Workload, Vec<String>)> {
    let root: Value = serde_saphyr::from_str(text).map_err(|error| anyhow!("{error}"))?;
    let file = File(root.get("workload").unwrap_or(&root).clone());
    let trains = file.is_on("workflow.train") != Some(false);
    let saves = file.is_on("workflow.checkpoint") == Some(true);
    let needed = |paths: &[&str]| match file.count(paths)? {
        _ if !trains && saves => Ok(0),
        count => count.with_context(|| format!("{} is missing, or not above 0", paths[0])),
    };
    let shape = [
        needed(&["dataset.num_files_train"])?,
        file.count(&["dataset.num_samples_per_file"])?.unwrap_or(1),
        needed(&["dataset.record_length_bytes", "dataset.record_length"])?.max(1),
        file.count(&["dataset.record_length_bytes_stdev", "dataset.record_length_stdev"])?.unwrap_or(0),
    ];
    let name = file.get("model.name").or(file.get("model")).and_then(Value::as_str).unwrap_or("dlio");
    let (batch, workers) =
        (file.count(&["reader.batch_size"])?.unwrap_or(1), file.count(&["reader.read_threads"])?.unwrap_or(1));
    let mut workload =
        Workload::new(name, shape, batch, workers, file.number(&["train.computation_time"])?.unwrap_or(0.0));
    workload.shape.subfolders = file.count(&["dataset.num_subfolders_train"])?.unwrap_or(0);
    workload.preprocess_seconds = file.number(&["reader.preprocess_time"])?.unwrap_or(0.0);
    workload.epochs = file.count(&["train.epochs", "checkpoint.num_checkpoints_write"])?.unwrap_or(1);
    workload.most_steps = file.count(&["train.total_training_steps"])?;
    workload.piece_bytes = file.count(&["reader.transfer_size"])?.unwrap_or(workload.piece_bytes);
    workload.pass_percent = 100.0 * file.number(&["metric.au"])?.unwrap_or(0.9);

    let mut notes = Vec::new();
    match file.count(&["model.model_size_bytes", "model.model_size", "checkpoint.model_size"])?.filter(|_| saves) {
        Some(bytes) => {
            let every_steps = file.count(&["checkpoint.steps_between_checkpoints"])?;
            let first_epoch = file.count(&["checkpoint.checkpoint_after_epoch"])?.unwrap_or(1);
            let every_epochs = file.count(&["checkpoint.epochs_between_checkpoints"])?.unwrap_or(1);
            workload.checkpoints = Some(Checkpoints { bytes, writers: 1, every_steps, first_epoch, every_epochs });
        }
        None if saves => {
            notes.push("checkpoint sizes are not worked out from a model's layers; pass --checkpoint-size".into())
        }
        None => {}
    }
    if file.is_on("workflow.evaluation") == Some(true) {
        notes.push("evaluation passes are not emulated".into());
    }
    ensure!(workload.pass_percent <= 100.0, "metric.au is a share, such as 0.9");
    Ok((workload, notes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_spellings_give_the_same_workload() {
        let shared = "workflow: {train: True, checkpoint: True}\nreader: {batch_size: '7', read_threads: 4}\nmetric: {au: 0.9}\n";
        let old = "model: unet3d\ndataset: {num_files_train: 168, record_length: 146600628, record_length_stdev: 68341808}\n\
                   train: {epochs: 5, computation_time: 0.323, total_training_steps: -1}\n\
                   checkpoint: {model_size: 499153191, checkpoint_after_epoch: 5, epochs_between_checkpoints: 2}";
        let new = "model: {name: unet3d, model_size_bytes: 499153191}\ntrain: {epochs: 5, computation_time: {mean: 0.323}}\n\
                   dataset: {num_files_train: 168, record_length_bytes: 146600628, record_length_bytes_stdev: 68341808}\n\
                   checkpoint: {checkpoint_after_epoch: 5, epochs_between_checkpoints: 2}";
        for text in [old, new] {
            assert_eq!(parse(&format!("{shared}{text}")).unwrap().0, Workload::preset("unet3d", true).unwrap());
        }
        assert!(
            parse("dataset: {num_files_train: many}").unwrap_err().to_string().contains("num_files_train is \"many\"")
        );
    }
}
