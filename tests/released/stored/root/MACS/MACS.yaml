files:
- annotations:
  - annotator_id: 7
    sentence: airport-lisbon-0-0-a.wav 0
    tags: []
  - annotator_id: 8
    sentence: airport-lisbon-0-0-a.wav 1
    tags:
    - birds_singing
  filename: airport-lisbon-0-0-a.wav
- annotations:
  - annotator_id: 7
    sentence: airport-lisbon-1-1-a.wav 0
    tags: []
  - annotator_id: 8
    sentence: airport-lisbon-1-1-a.wav 1
    tags:
    - birds_singing
  - annotator_id: 9
    sentence: airport-lisbon-1-1-a.wav 2
    tags:
    - birds_singing
    - birds_singing
  filename: airport-lisbon-1-1-a.wav
- annotations:
  - annotator_id: 7
    sentence: airport-lisbon-2-2-a.wav 0
    tags: []
  - annotator_id: 8
    sentence: airport-lisbon-2-2-a.wav 1
    tags:
    - birds_singing
  - annotator_id: 9
    sentence: airport-lisbon-2-2-a.wav 2
    tags:
    - birds_singing
    - birds_singing
  - annotator_id: 10
    sentence: airport-lisbon-2-2-a.wav 3
    tags:
    - birds_singing
    - birds_singing
    - birds_singing
  filename: airport-lisbon-2-2-a.wav
- annotations:
  - annotator_id: 7
    sentence: airport-lisbon-3-3-a.wav 0
    tags: []
  - annotator_id: 8
    sentence: airport-lisbon-3-3-a.wav 1
    tags:
    - birds_singing
  - annotator_id: 9
    sentence: airport-lisbon-3-3-a.wav 2
    tags:
    - birds_singing
    - birds_singing
  - annotator_id: 10
    sentence: airport-lisbon-3-3-a.wav 3
    tags:
    - birds_singing
    - birds_singing
    - birds_singing
  - annotator_id: 11
    sentence: airport-lisbon-3-3-a.wav 4
    tags:
    - birds_singing
    - birds_singing
    - birds_singing
    - birds_singing
  filename: airport-lisbon-3-3-a.wav
- annotations:
  - annotator_id: 7
    sentence: airport-lisbon-4-4-a.wav 0
    tags: []
  - annotator_id: 8
    sentence: airport-lisbon-4-4-a.wav 1
    tags:
    - birds_singing
  filename: airport-lisbon-4-4-a.wav
- annotations:
  - annotator_id: 7
    sentence: airport-lisbon-5-5-a.wav 0
    tags: []
  - annotator_id: 8
    sentence: airport-lisbon-5-5-a.wav 1
    tags:
    - birds_singing
  - annotator_id: 9
    sentence: airport-lisbon-5-5-a.wav 2
    tags:
    - birds_singing
    - birds_singing
  filename: airport-lisbon-5-5-a.wav
- annotations:
  - annotator_id: 7
    sentence: airport-lisbon-6-6-a.wav 0
    tags: []
  - annotator_id: 8
    sentence: airport-lisbon-6-6-a.wav 1
    tags:
    - birds_singing
  - annotator_id: 9
    sentence: airport-lisbon-6-6-a.wav 2
    tags:
    - birds_singing
    - birds_singing
  - annotator_id: 10
    sentence: airport-lisbon-6-6-a.wav 3
    tags:
    - birds_singing
    - birds_singing
    - birds_singing
  filename: airport-lisbon-6-6-a.wav
- annotations:
  - annotator_id: 7
    sentence: airport-lisbon-7-7-a.wav 0
    tags: []
  - annotator_id: 8
    sentence: airport-lisbon-7-7-a.wav 1
    tags:
    - birds_singing
  - annotator_id: 9
    sentence: airport-lisbon-7-7-a.wav 2
    tags:
    - birds_singing
    - birds_singing
  - annotator_id: 10
    sentence: airport-lisbon-7-7-a.wav 3
    tags:
    - birds_singing
    - birds_singing
    - birds_singing
  - annotator_id: 11
    sentence: airport-lisbon-7-7-a.wav 4
    tags:
    - birds_singing
    - birds_singing
    - birds_singing
    - birds_singing
  filename: airport-lisbon-7-7-a.wav
