//! Knowledge distillation: the divergence from a teacher's whole distribution, at each target.
//!
//! On a given answer it is the forward KL (Hinton et al., 2015). On the student's own answer it is the
//! reverse KL, as in on-policy distillation (Agarwal et al., 2024).

use super::{Loss, Objective, Prediction};
use crate::error::{Result, Setting, ensure};
use crate::model::Decoder;
use crate::pretrained::Pretrained;
use crate::train::parameters;

#[derive(Debug)]
pub(super) struct Distill {
    teacher: Decoder,
    checksum: u32,
}

impl Distill {
    pub(super) fn new(teacher: &Decoder) -> Self {
        Self {
            teacher: teacher.clone(),
            checksum: parameters::checksum(teacher),
        }
    }
}

impl Objective for Distill {
    fn name(&self) -> String {
        format!(
            "distill from a teacher with the weights {:08x}",
            self.checksum
        )
    }

    fn loss(&self, student: &Prediction) -> Result<Loss> {
        let batch = student.batch();
        let teacher = Prediction::in_run(&self.teacher, batch)?;
        let sum = if batch.is_sampled {
            student.reverse_kl(&teacher)?
        } else {
            student.forward_kl(&teacher)?
        };
        self.teacher.check_files()?;
        Ok(Loss::new(sum, batch.target_count))
    }
}

/// Refuses a teacher whose logits are not those of the student's tokens.
pub(in crate::train) fn check_teacher(student: &Pretrained, teacher: &Pretrained) -> Result<()> {
    let (own, theirs) = (&student.tokenizer, &teacher.tokenizer);
    let has_same_tokens = own.vocab_size() == theirs.vocab_size() && own.shares_ids_with(theirs);
    let has_all_logits = teacher.decoder.config().vocab_size >= student.decoder.config().vocab_size;
    ensure!(
        has_same_tokens && has_all_logits,
        "the teacher has another vocabulary than the model, so their distributions cannot be compared; have it \
         answer your prompts with {}, and fine-tune on that file with no {}"; Setting::AnswerFile, Setting::Teacher
    );
    Ok(())
}
