from trainer_cli import Hook


class InSecondTrial(Hook):
    observes_only = True

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.work_dir.name == "trial-001" and runner.iter == 3:
            runner.request_stop(finished=False)
