// What batch.py uploads: an array of words that begins with the rows. Places are indexes into that array.
#define PAGE_SLOTS 32

typedef struct {
  int token;
  int slot;  // across the whole store
  int position;
  int visible;
  int table;             // the place of its sequence's pages
  int swaps, swaps_end;  // the places of its pairs of a slot and its stand-in
  int turns;             // the place of its cosines, which its sines follow
  float growth;
} Row;

typedef struct {
  float temperature;
  float scale;  // of the logits, in reported probabilities
  uint key_low, key_high;
  int banned, banned_end;
  int target;
  int ranked;  // how many of the best tokens to list
  int answer;  // a place in the answers
} Query;
