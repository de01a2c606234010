"""Predicting entities, with their character offsets."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from trainer_cli.domains.language.entities.rows import WORD_NUMBERS_FIELD, WindowRows
from trainer_cli.domains.language.entities.tags import TagSet
from trainer_cli.errors import InputError
from trainer_cli.inference.prediction.predictor import PredictionRequest, Predictor, append_input_columns
from trainer_cli.inference.prediction.writers import Columns

Entity = dict[str, Any]


class EntityPredictor(Predictor):
    """Returns a list of entities for each text. Each has `start`, `end`, `label`, `score` and `text`.

    For a list of tokens, the offsets refer to those joined by spaces, and `token_start` and `token_end` are added.
    """

    option_names = ()
    main_column = "entities"

    def iterate_item_predictions(self, items: Sequence[Any], options: Mapping[str, Any]) -> Iterator[Columns]:
        yield {self.main_column: self.predict_entities(cast(WindowRows, self.model.encode_items(items)))}

    def iterate_file_predictions(self, request: PredictionRequest) -> Iterator[Columns]:
        suffix = request.output_path.suffix.lower() if request.output_path else ".csv"
        if suffix == ".npy":
            raise InputError(f"--output must be a .jsonl or .csv file for entities; got '{request.output_path}'.")
        first_id = 0
        for rows in self.build_input_source(request).load_unlabelled_rows(self.model.model_context.data.spec):
            assert isinstance(rows, WindowRows)
            predictions: list[Any] = self.predict_entities(rows)
            if suffix != ".jsonl":
                predictions = [json.dumps(entities, ensure_ascii=False) for entities in predictions]
            columns = {"id": list(range(first_id, first_id + len(predictions))), self.main_column: predictions}
            kept_columns = {name: [row.columns[name] for row in rows.documents] for name in request.keep_columns}
            yield append_input_columns(columns, kept_columns)
            first_id += len(predictions)

    def predict_entities(self, rows: WindowRows) -> list[list[Entity]]:
        """Return the entities of each document of `rows`."""
        tag_set = TagSet.from_spec(self.model.model_context.data.spec)
        predictions = []
        for index, windows in itertools.groupby(self._iterate_windows(rows), lambda window: window[0]):
            word_indices, class_indices, probabilities = map(np.concatenate, list(zip(*windows, strict=True))[1:])
            document = rows.documents[index]
            offsets = rows.tokenized_documents[index].word_offsets[word_indices].tolist()
            entities = []
            for first_index, last_index, label_index in zip(*tag_set.find_entities(class_indices), strict=True):
                start = offsets[first_index][0]
                end = offsets[last_index][1]
                score = float(probabilities[first_index : last_index + 1].mean())
                entity = {"start": start, "end": end, "label": tag_set.labels[label_index], "score": score}
                entity["text"] = document.text[start:end]
                if document.token_offsets is not None:
                    entity |= {
                        "token_start": int(word_indices[first_index]),
                        "token_end": int(word_indices[last_index]) + 1,
                    }
                entities.append(entity)
            predictions.append(entities)
        return predictions

    def _iterate_windows(self, rows: WindowRows) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each window's document index, and the index, the class and the probability of each of its words."""
        for batch, logits in self.model.iterate_validated_outputs(rows):
            probabilities, class_indices = (values.cpu().numpy() for values in logits.float().softmax(-1).max(-1))
            word_numbers = batch[WORD_NUMBERS_FIELD].cpu().numpy()
            for row, index in enumerate(batch["id"].tolist()):
                is_word = word_numbers[row] > 0
                yield index, word_numbers[row, is_word] - 1, class_indices[row, is_word], probabilities[row, is_word]
