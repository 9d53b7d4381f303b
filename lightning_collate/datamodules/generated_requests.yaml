# The words of the generated requests. A change here needs a higher SAMPLE_VERSION.
templates:
  weather:
    - will it {fall} in {city}
    - what is the forecast for {city}
    - how {warmth} is it in {city}
    - is it going to {fall}
    - do I need {wear} in {city}
  music:
    - play some {genre}
    - put on my {genre} playlist
    - I want to hear {genre} from {city}
    - find a {genre} song
    - turn up the {genre} music
  travel:
    - book a {ride} to {city}
    - when does the {ride} leave for {city}
    - I need a {ride} ticket
    - find a cheap {ride} to {city}
    - how long is the {ride} trip
  food:
    - order some {dish}
    - find a recipe for {dish}
    - where can I eat {dish} in {city}
    - book a table for dinner in {city}
    - I want to cook {dish}
  reminder:
    - remind me to {chore}
    - set an alarm so I {chore}
    - do not let me forget to {chore}
    - make a note to {chore}
    - wake me up in time to {chore}
slots:
  city: [Paris, Lagos, Lima, Oslo, Tokyo, Cairo, Delhi, Quito, Perth, Rome]
  fall: [rain, snow, hail, freeze]
  warmth: [hot, cold, windy, humid]
  wear: [an umbrella, a coat, sunscreen]
  genre: [jazz, rock, folk, piano, reggae, blues]
  ride: [train, flight, bus, ferry]
  dish: [pizza, noodles, soup, curry, tacos, sushi]
  chore: [call the bank, water the plants, pay the rent, walk the dog, buy stamps]
# Shared by all classes, so that the telling words lie anywhere in texts of any length.
openings: ["", "", "", "hey, ", "okay, ", "sorry, ", "one more thing, ", "before I go out, "]
times: ["", "", " today", " tonight", " tomorrow", " on Friday", " this weekend", " at noon"]
closings: ["", "", "", ", please", ", thanks", ", if you can", ", when you have a moment"]
